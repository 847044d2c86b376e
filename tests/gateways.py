"""Agent Assembly's real gateway, a scripted one, and an agent that speaks to either."""

import json
import secrets
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue

import grpc
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ebpf_agent.assembly import methods
from ebpf_agent.assembly.identity import did_of, topology_id
from ebpf_agent.proto import assembly_pb2 as pb
from tools.programs.assembly import GATEWAY

POLICY = """
apiVersion: agent-assembly/v1
kind: Policy
metadata: {name: test, version: "1.0.0"}
spec:
  network: {allowlist: [good.example.com, 127.0.0.1, "::1"]}
  capabilities: {deny: [file_write]}
  approval_timeout_secs: %d
  budget: {daily_limit_usd: 0.5, action_on_exceed: suspend}
  tools:
    os.exec: {allow: true, requires_approval_if: 'args.command contains "deploy"'}
    os.listen: {allow: false}
"""
APPROVED, REJECTED = 1, 2
_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


def free_address(host="127.0.0.1"):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"{host}:{taken.getsockname()[1]}"


def connect(address):
    return grpc.insecure_channel(address, _CHANNEL)


def field(number, data):
    """One of a message that the daemon never sends, and so has no class for."""
    assert len(data) < 128
    return bytes([number << 3 | 2, len(data)]) + data


class RealGateway:
    def __init__(self, home, approval_seconds=300, **env):
        self.address, self._home, self._env = free_address(), Path(home), env
        self._home.mkdir(exist_ok=True)
        (self._home / "policy.yaml").write_text(POLICY % approval_seconds)

    def start(self):
        options = "--policy", "policy.yaml", "--listen", self.address, "--audit-dir", "audit"
        self.process = subprocess.Popen(
            [*GATEWAY, *options],
            cwd=self._home,
            env={"HOME": self._home, **self._env},
            stdout=subprocess.DEVNULL,
        )
        eventually(self._listens, 120)

    def _listens(self):
        assert self.process.poll() is None, "the gateway exited"
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", int(self.address.rpartition(":")[2])))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def audit(self, kind):
        """The payloads of that kind in its log."""
        text = "".join(path.read_text() for path in self._home.glob("audit/*.jsonl"))
        entries = map(json.loads, text.split("\n")[:-1])
        return [json.loads(each["payload"]) for each in entries if each["event_type"] == kind]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class FakeGateway(grpc.GenericRpcHandler):
    """Accepts and allows everything, but for what `script` says by path."""

    def __init__(self, credentials=None):
        self.calls, self.tokens, self.streams = [], [], []
        self.status = {}
        self.script = {
            methods.CHALLENGE.path: pb.ChallengeResponse(nonce=b"n" * 32),
            methods.REGISTER.path: self._register,
            methods.CHECK.path: pb.CheckActionResponse(decision=pb.ALLOW),
            methods.LINEAGE.path: self._lineage,
            methods.SUBSCRIBE.path: self._stream,
            methods.CONTROL.path: self._stream,
            methods.HALTS.path: self._stream,
        }
        self._server = grpc.server(ThreadPoolExecutor(64), [self])
        self.address = free_address()
        if credentials:
            self._server.add_secure_port(self.address, credentials)
        else:
            self._server.add_insecure_port(self.address)

    def requests(self, method):
        return [
            method.request.FromString(data) for path, data, _ in self.calls if path == method.path
        ]

    def send(self, method, message):
        """To the newest such stream, if one is open."""
        for path, queue, context in reversed(self.streams):
            if path == method.path and context.is_active():
                queue.put(message)
                return True
        return False

    def service(self, details):
        def serve(requests, context):
            step = self.script.get(details.method, b"")
            if getattr(step, "whole", False):
                replies = step(requests, context)
            else:
                data = next(requests, b"")
                self.calls.append((details.method, data, dict(context.invocation_metadata())))
                context.path = details.method
                replies = step(data, context) if callable(step) else [step]
            for reply in replies:
                yield reply if isinstance(reply, bytes) else reply.SerializeToString()

        return grpc.stream_stream_rpc_method_handler(serve)

    def _register(self, data, context):
        self.tokens.append(secrets.token_hex(18))
        yield pb.RegisterResponse(credential_token=self.tokens[-1], heartbeat_interval_sec=1)

    def _lineage(self, data, context):
        status = self.status.get(pb.GetLineageRequest.FromString(data).agent_id, "")
        yield pb.GetLineageResponse(ancestors=[{"status": status}])

    def _stream(self, data, context):
        queue = Queue()
        context.send_initial_metadata(())
        if context.add_callback(lambda: queue.put(None)):
            self.streams.append((context.path, queue, context))
            while (message := queue.get()) is not None:
                yield message

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()


class Agent:
    """Does by hand what the SDK does, and what an operator's tools do."""

    def __init__(self, address, team="t"):
        self.channel = connect(address)
        self.key = Ed25519PrivateKey.generate()
        self.public = self.key.public_key().public_bytes_raw()
        self.did = did_of(self.public)
        self.id = pb.AgentId(team_id=team, agent_id=self.did)
        self.topology_id = topology_id(self.id)
        self.token = ""

    def send(self, path, data):
        metadata = [(methods.TOKEN_HEADER, self.token)] if self.token else []
        return self.channel.unary_unary(path)(data, metadata=metadata, timeout=60)

    def call(self, method, request):
        return method.reply.FromString(self.send(method.path, request.SerializeToString()))

    @property
    def credential(self):
        return pb.Credential(agent_id=self.id, credential_token=self.token)

    def register(self, **fields):
        who = {"agent_id": self.id, "public_key": self.public.hex()}
        nonce = self.call(methods.CHALLENGE, pb.ChallengeRequest(**who)).nonce
        proof = {"registration_nonce": nonce, "possession_proof": self.key.sign(nonce)}
        request = pb.RegisterRequest(**{"name": "by-hand", **who, **proof, **fields})
        self.token = self.call(methods.REGISTER, request).credential_token
        return self

    def pending(self):
        return [each.request_id for each in self.call(methods.LIST_PENDING, pb.Empty()).requests]

    def decide(self, approval, decision):
        request = field(1, approval.encode()) + bytes([0x10, decision]) + field(4, b"because")
        assert self.send(methods.DECIDE_PATH, request) == b"\x08\x01"

    def overspend(self):
        """Two calls to a model, of 268 million tokens each."""
        llm_call = field(6, field(1, field(1, b"gpt-4o") + b"\x10\xff\xff\xff\x7f"))
        for _ in range(2):
            self.send(methods.CHECK.path, self.credential.SerializeToString() + llm_call)


def eventually(condition, patience=20):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result
