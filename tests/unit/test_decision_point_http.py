"""The real server on loopback: HTTP's two dialects, credentials, reloads and the log."""

import asyncio
import http.client
import json
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager

import grpc
import pytest
import trustme

from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.decision_point.credentials import Tokens
from ebpf_agent.decision_point.files import Loaded
from ebpf_agent.decision_point.http_api import BATCH, DISCOVERY, MAX_BATCH, SINGLE
from ebpf_agent.decision_point.query import MAX_BYTES
from ebpf_agent.decision_point.server import serving
from ebpf_agent.errors import InputError
from ebpf_agent.proto.agentguard_pb2 import EvaluationRequest
from ebpf_agent.proto.agentguard_pb2_grpc import AccessEvaluationStub

TEXT = """permit (principal, action == Action::"ToolCall::read_doc", resource);
@id("private") @reason("Private.") forbid (principal, action, resource == Document::"no");
"""
YES, NO = ({"resource": {"type": "Document", "id": name}} for name in ("yes", "no"))
AUTHZEN = {"subject": {"type": "User", "id": "u"}, "action": {"name": "read_doc"}}
AGENTGUARD = AUTHZEN | {"action": {"type": "Action", "id": "ToolCall::read_doc"}}


class Server:
    def __init__(self, process, directory):
        self.process, self.directory = process, directory
        self.address = process.stdout.readline().split()[-1]

    def send(self, path, body=None, tls=None, **headers):
        if tls:
            connection = http.client.HTTPSConnection(self.address, timeout=30, context=tls)
        else:
            connection = http.client.HTTPConnection(self.address, timeout=30)
        headers = {"Content-Type": "application/json"} | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        try:
            connection.request("GET" if body is None else "POST", path, data, headers)
            reply = connection.getresponse()
            reply.text = reply.read().decode()
        finally:
            connection.close()
        return reply

    def json(self, *args, **options):
        reply = self.send(*args, **options)
        assert (reply.status, reply.headers["Content-Type"]) == (200, "application/json")
        return json.loads(reply.text)

    def grpc(self, credentials=None, context_json="", timeout=30, **metadata):
        options = [("grpc.enable_http_proxy", 0)]
        request = EvaluationRequest(**AGENTGUARD | YES, context_json=context_json)
        with (
            grpc.secure_channel(self.address, credentials, options)
            if credentials
            else grpc.insecure_channel(self.address, options)
        ) as channel:
            try:
                call = AccessEvaluationStub(channel).Evaluation
                return call(request, timeout, list(metadata.items())).decision
            except grpc.RpcError as error:
                return error.code().name

    def says(self, text):
        assert any(text in line for line in self.process.stderr)

    def last_record(self):
        return json.loads((self.directory / "log").read_text().splitlines()[-1])


@contextmanager
def started(directory, *options):
    if not (directory / "gate.cedar").exists():
        (directory / "gate.cedar").write_text(TEXT)
    program = (
        "from ebpf_agent.decision_point import service; service.POLL = 0.05;"
        "from ebpf_agent.cli.policy_serve import serve; serve()"
    )
    command = [sys.executable, "-c", program, "--cedar", "gate.cedar", "--listen", "127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *options], cwd=directory, text=True, **pipes) as process:
        try:
            yield Server(process, directory)
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read() and process.wait() == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with started(tmp_path_factory.mktemp("serve"), "--decision-log", "log") as server:
        yield server


@pytest.mark.parametrize("dialect", [AUTHZEN, AGENTGUARD])
@pytest.mark.parametrize("path", [SINGLE, BATCH])
def test_a_single_question(server, dialect, path):
    assert server.json(path, dialect | YES | {"evaluations": [], "new": 1}) == {"decision": True}
    denial = {"decision": False, "reason": "Private.", "context": {"reason": "Private."}}
    assert server.json(path, b"\xef\xbb\xbf" + json.dumps(dialect | NO).encode()) == denial


@pytest.mark.parametrize(
    ("semantic", "items", "expected"),
    [
        (None, [YES, NO, {}, YES], [True, False, False, True]),
        ("execute_all", [NO, YES, NO], [False, True, False]),
        ("deny_on_first_deny", [YES, NO, YES], [True, False]),
        ("deny_on_first_deny", [YES, {}, YES], [True, False]),
        ("permit_on_first_permit", [NO, {}, YES, NO], [False, False, True]),
        (None, [YES | {"action": {"name": "other"}}, YES], [False, True]),
    ],
)
def test_batches(server, semantic, items, expected):
    inherited = AUTHZEN | {"evaluations": items, "options": {"evaluations_semantic": semantic}}
    whole = {"evaluations": [AGENTGUARD | item for item in items], "evaluation_semantics": semantic}
    for body in inherited, whole:
        assert [item["decision"] for item in server.json(BATCH, body)["evaluations"]] == expected


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "truncated"),
        (b"[]", 400, "Expected `object`"),
        (b'{"context": "\xff"}', 400, "the body"),
        (b'{"context":' * 100_000, 400, "the body"),
        (AUTHZEN, 400, "`resource`"),
        (AUTHZEN | YES | {"subject": {"type": "User", "id": 1}}, 400, "subject.id"),
        (AUTHZEN | YES | {"subject": {"type": "a b", "id": ""}}, 400, "principal"),
        (AUTHZEN | YES | {"action": {}}, 400, "no name"),
        (AUTHZEN | YES | {"context": {"a": json.loads("[" * 600 + "]" * 600)}}, 400, "nested"),
        ({"evaluations": [YES], "options": {"evaluations_semantic": "any"}}, 400, "'any'"),
        ({"evaluations": [{}] * (MAX_BATCH + 1)}, 413, "at most 1000"),
        ({"evaluations": [{}] * 1000, "context": {"a": "x" * 20_000}}, 413, "inherit"),
        (b" " * (MAX_BYTES + 1), 413, str(MAX_BYTES)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request(server, body, status, cause):
    reply = server.send(BATCH, body, **{"X-Request-ID": "r1"})
    assert (reply.status, reply.headers["X-Request-ID"]) == (status, "r1")
    assert cause in reply.text


def test_only_json_is_taken(server):
    assert server.send(SINGLE, AUTHZEN | YES, **{"Content-Type": "text/plain"}).status == 400


def test_discovery_health_and_metrics(server):
    found = server.json(DISCOVERY)
    assert found["policy_decision_point"] == f"http://{server.address}"
    assert found["access_evaluations_endpoint"] == f"http://{server.address}{BATCH}"
    assert server.send("/healthz").status == server.send("/readyz").status == 200
    assert server.grpc() is True
    assert 'ebpf_agent_pdp_decisions_total{result="allow"}' in server.send("/metrics").text


def test_the_shared_port_takes_a_dribbled_request_and_a_large_call(server):
    with socket.create_connection(server.address.split(":"), timeout=30) as client:
        client.sendall(b"P")
        time.sleep(0.05)
        client.sendall(b"UT /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 405"
    assert server.grpc(context_json=json.dumps({"a": "x" * (MAX_BYTES - 999)})) is True
    assert server.grpc(context_json=" " * MAX_BYTES) == "RESOURCE_EXHAUSTED"


def test_the_log_is_redacted_and_no_answer_goes_unlogged(server):
    log = server.directory / "log"
    context = {"argv": ["x", "--password", "hunter22"], "deep": [{"api_key": "hunter22"}]}
    reply = server.send(SINGLE, AUTHZEN | NO | {"context": context}, **{"X-Request-ID": "r2"})
    record = server.last_record()
    assert (record["result"], record["policies"]) == ("deny", ["private"])
    assert (record["request_id"], record["context"]["argv"][1]) == ("r2", "--password")
    assert record["span_id"] == reply.headers["x-agentguard-span-id"]
    assert "hunter22" not in log.read_text() and log.stat().st_mode & 0o777 == 0o600

    log.unlink()
    log.mkdir()
    assert (server.send(SINGLE, AUTHZEN | YES).status, server.grpc()) == (500, "INTERNAL")
    assert server.send("/readyz").status == 503
    log.rmdir()
    assert server.send("/readyz").status == 200
    assert server.grpc() is True and server.last_record()["protocol"] == "grpc"


def test_reloads(tmp_path):
    def publish(version, text):
        """As the kubelet updates a ConfigMap."""
        (tmp_path / version).mkdir()
        (tmp_path / version / "gate.cedar").write_text(text)
        (tmp_path / "new").symlink_to(version)
        (tmp_path / "new").replace(tmp_path / "..data")

    publish("1", TEXT)
    (tmp_path / "gate.cedar").symlink_to("..data/gate.cedar")
    with started(tmp_path) as server:
        publish("2", "permit (")
        server.says("Kept the last good gate.cedar: gate.cedar:1")
        assert server.grpc() is True and "pdp_stale 1" in server.send("/metrics").text
        publish("3", TEXT.replace('"no"', '"yes"'))
        server.says("Reloaded")
        assert server.grpc() is False and "pdp_stale 0" in server.send("/metrics").text
        server.process.send_signal(signal.SIGHUP)
        server.says("Reloaded")


def test_a_file_that_is_still_being_written_waits(tmp_path):
    path = tmp_path / "p"
    loaded = Loaded(lambda: None, [path])
    for text in "half", "and the rest":
        path.write_text(text)
        assert not loaded.changed()
    assert loaded.changed()


def test_tls_client_certificates_and_tokens(tmp_path):
    def issue():
        ca = trustme.CA()
        leaf = ca.issue_cert("127.0.0.1")
        (tmp_path / "new").write_bytes(leaf.private_key_and_cert_chain_pem.bytes())
        (tmp_path / "new").replace(tmp_path / "cert")
        ca.cert_pem.write_to_path(tmp_path / "ca")
        return ca

    def client(trusted, issuer):
        context, identity = ssl.create_default_context(), ()
        context.set_alpn_protocols(["h2", "http/1.1"])
        trusted.configure_trust(context)
        if issuer:
            leaf = issuer.issue_cert("client.example.com")
            leaf.configure_cert(context)
            identity = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
        return context, grpc.ssl_channel_credentials(trusted.cert_pem.bytes(), *identity)

    def refused(tls, credentials):
        with pytest.raises((OSError, http.client.HTTPException)):
            server.send("/healthz", tls=tls)
        return server.grpc(credentials, authorization="Bearer two") == "UNAVAILABLE"

    ca = issue()
    (tmp_path / "tokens").write_text("# old\none\n\ntwo\n", "utf-8-sig", newline="\r\n")
    options = "--tls-cert cert --tls-key cert --tls-client-ca ca --token-file tokens"
    with started(tmp_path, *options.split()) as server:
        tls, credentials = client(ca, ca)
        assert server.json(DISCOVERY, tls=tls)["policy_decision_point"].startswith("https://")
        for token in "one", "two":
            assert server.json(SINGLE, AUTHZEN | YES, tls, Authorization=f"Bearer {token}")
            assert server.grpc(credentials, authorization=f"bearer {token}") is True
        for header in {}, *({"authorization": bad} for bad in ("Bearer", "Bearer on", "Basic one")):
            assert server.send(SINGLE, AUTHZEN | YES, tls, **header).status == 401
            assert server.grpc(credentials, **header) == "UNAUTHENTICATED"
        assert server.send("/metrics", tls=tls).status == 401
        assert refused(None, None) and refused(*client(ca, None))

        (tmp_path / "tokens").write_text("two")
        server.says("Reloaded tokens")
        assert server.grpc(credentials, authorization="Bearer one") == "UNAUTHENTICATED"
        next_ca = issue()
        server.says("Reloaded cert")
        assert server.grpc(client(next_ca, next_ca)[1], authorization="Bearer two") is True
        assert refused(*client(next_ca, ca))


@pytest.mark.parametrize("text", ["", "# none\n", "two words", "é"])
def test_a_bad_token_file(tmp_path, text):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(InputError, match="tokens"):
        Tokens(tmp_path / "tokens")


def test_it_will_not_listen_beyond_loopback_unprotected(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(InputError, match="--insecure"):
        asyncio.run(serving(CedarPolicy(TEXT, "p"), "0.0.0.0:0").__aenter__())
