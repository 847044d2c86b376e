"""What the real gateway can't be made to do."""

import subprocess
import sys
import time

import grpc
import pytest
import trustme

from ebpf_agent.assembly import methods
from ebpf_agent.assembly.methods import CHECK, REGISTER, REPORT
from ebpf_agent.deciders.question import DeciderError
from ebpf_agent.errors import Error
from ebpf_agent.proto import assembly_pb2 as pb
from tests.gateways import Agent, FakeGateway, eventually, free_address

Reply = pb.CheckActionResponse


def failing(code, text=lambda context: "no"):
    return lambda data, context: context.abort(code, text(context))


def test_a_daemon_with_no_gateway_imports_nothing_for_one():
    script = """
import asyncio, pathlib, sys
from ebpf_agent.assembly import Assembly
before = set(sys.modules)
asyncio.run(Assembly(*[None] * 5, pathlib.Path("/"), "n").configure({}))
assert set(sys.modules) == before
assert not {"pyroute2", "base58", "cryptography", "ebpf_agent.proto.assembly_pb2"} & before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_only_an_explicit_yes_allows(host, fake):
    host.start(fake.address)
    assert host.ask().allowed
    for nonsense, cause in [
        (b"", "no decision"),
        (b"\x08\x63", "no decision"),
        (b"\xff\xff\xff", "malformed"),
        (Reply(decision=pb.PENDING), "no decision"),
        (lambda data, context: [], "malformed"),
        (failing(grpc.StatusCode.INTERNAL), "INTERNAL"),
    ]:
        fake.script[CHECK.path] = nonsense
        with pytest.raises(DeciderError, match=cause):
            host.ask()
    assert len(fake.tokens) == 1


def test_retries_and_time_are_bounded(host, fake):
    host.start(fake.address, retries=1)
    fake.script[CHECK.path] = failing(grpc.StatusCode.UNAVAILABLE)
    with pytest.raises(DeciderError, match="UNAVAILABLE"):
        host.ask()
    assert len(fake.requests(CHECK)) == 2
    host.configure(fake.address, timeout=0.1)
    fake.script[CHECK.path] = lambda data, context: time.sleep(0.5) or []
    with pytest.raises(DeciderError, match=r"timed out after 0\.1s"):
        host.ask()
    assert len(fake.tokens) == 1, "a new timeout needs no new registration"
    host.configure(free_address(), timeout=0.1)
    with pytest.raises(DeciderError, match="can't be reached"):
        host.ask()


@pytest.mark.parametrize(
    "reply",
    [
        Reply(decision=pb.DENY, policy_rule="a2a_identity_verification"),
        Reply(decision=pb.ALLOW, agent_identity_assurance=Reply.ASSERTED),
    ],
)
def test_a_verdict_on_a_stale_token_is_none_on_the_agent(host, fake, reply):
    fake.script[CHECK.path] = reply
    host.start(fake.address)
    with pytest.raises(DeciderError, match="token"):
        host.ask()
    assert len(fake.requests(CHECK)) == 2


def test_a_suspended_node_gets_no_yes(host, fake):
    fake.script[methods.HEARTBEAT.path] = pb.HeartbeatResponse(should_suspend=True)
    host.start(fake.address)
    eventually(lambda: len(fake.requests(methods.HEARTBEAT)) >= 2)
    with pytest.raises(DeciderError, match="suspended this node"):
        host.ask()


def test_an_approval_may_outrun_its_pending(host, fake):
    def approve_first(data, context):
        resolved = {"request_id": "a1", "decision": "APPROVED"}
        assert fake.send(methods.SUBSCRIBE, pb.InvalidationEvent(approval_resolved=resolved))
        time.sleep(0.1)
        yield Reply(decision=pb.PENDING, approval_id="a1")

    fake.script[CHECK.path] = approve_first
    host.start(fake.address)
    answer = host.ask()
    assert (answer.allowed, answer.approval) == (True, "a1")


def test_an_approval_that_a_restart_lost_is_asked_for_again(host, fake):
    replies = iter([Reply(decision=pb.PENDING, approval_id="a1"), Reply(decision=pb.ALLOW)])
    fake.script[CHECK.path] = lambda data, context: [next(replies)]
    fake.script[methods.LIST_PENDING.path] = lambda data, context: (
        failing(grpc.StatusCode.UNAUTHENTICATED)(data, context) if len(fake.tokens) == 1 else [b""]
    )
    host.start(fake.address)
    assert host.ask().allowed and len(fake.tokens) == 2


def test_leaving_the_gateway_ends_its_questions(host, fake):
    fake.script[CHECK.path] = Reply(decision=pb.PENDING, approval_id="a1")
    fake.script[methods.LIST_PENDING.path] = pb.ListPendingResponse(requests=[{"request_id": "a1"}])
    host.start(fake.address)
    asked = host.begin_asking()
    eventually(lambda: fake.requests(CHECK))
    host.stop()
    assert isinstance(asked.exception(20), DeciderError)
    assert fake.requests(methods.DEREGISTER)


def test_a_token_that_the_gateway_quotes_goes_no_further(host, fake, tmp_path, caplog):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfopensesame\r\n")
    quote = lambda context: str([value for _, value in context.invocation_metadata()])  # noqa: E731
    fake.script[CHECK.path] = fake.script[REPORT.path] = failing(grpc.StatusCode.INTERNAL, quote)
    host.start(fake.address, token_file=str(tmp_path / "token"))
    with pytest.raises(DeciderError) as failure:
        host.ask()
    host.violate()
    eventually(lambda: "violations wait" in caplog.text)
    assert {headers["authorization"] for _, _, headers in fake.calls} == {"Bearer opensesame"}
    assert fake.tokens[0] not in str(failure.value) and "opensesame" not in str(failure.value)
    host.assert_keeps_none([*fake.tokens, "opensesame"], caplog)


def test_mutual_tls_and_what_the_relay_lends(host, tmp_path):
    ca = trustme.CA()
    server, client = ca.issue_cert("gateway.example.com"), ca.issue_cert("n1")
    files = {"ca_file": ca.cert_pem, "key_file": client.private_key_pem}
    files["cert_file"] = client.cert_chain_pems[0]
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    (tmp_path / "token").write_text("opensesame")
    tls = {name: str(tmp_path / name) for name in files} | {"server_name": "gateway.example.com"}
    pair = server.private_key_pem.bytes(), server.cert_chain_pems[0].bytes()
    relay = free_address()
    with FakeGateway(grpc.ssl_server_credentials([pair], ca.cert_pem.bytes(), True)) as fake:
        host.start(fake.address, tls=tls, token_file=str(tmp_path / "token"), relay=relay)
        assert host.ask().allowed
        agent = Agent(relay).register()
        headers = [headers for path, _, headers in fake.calls if path == REGISTER.path][-1]
        assert "authorization" not in headers and methods.TOKEN_HEADER not in headers
        with pytest.raises(grpc.RpcError, match="certificate is only for"):
            agent.send("/other.Service/Call", b"")
        for change in {"cert_file": None, "key_file": None}, {"server_name": "other.example.com"}:
            weaker = {key: value for key, value in (tls | change).items() if value}
            host.configure(fake.address, tls=weaker, timeout=0.3)
            with pytest.raises(DeciderError):
                host.ask()
        with pytest.raises(Error, match="missing"):
            host.configure(fake.address, tls=tls | {"ca_file": str(tmp_path / "missing")})


def test_violations_are_reported_in_batches_and_outlast_a_restart(host, fake):
    def reported():
        return [each.event_id for batch in fake.requests(REPORT) for each in batch.events]

    host.violate(target="/before/the/gateway/was/known")
    host.start(fake.address)
    host.violate(250, target="/" + "x\udcff" * 300)
    host.violate(verdict="allow")
    host.violate(agent="", op="reload")
    eventually(lambda: (host.state_dir / "assembly/aa.reported").read_text() == "253")
    host.stop()
    host.violate(verdict="flag")
    host.start(fake.address)
    eventually(lambda: len(reported()) > 250)
    assert reported() == [f"n1/{id}" for id in (*range(2, 252), 254)]
    assert [len(batch.events) for batch in fake.requests(REPORT)] == [100, 100, 50, 1]
    first, last = fake.requests(REPORT)[0].events[0], fake.requests(REPORT)[-1].events[0]
    assert (first.decision, last.decision) == (pb.DENY, pb.DECISION_UNSPECIFIED)
    assert first.ByteSize() < 3000
