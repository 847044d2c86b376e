"""Against the real gateway and the real SDK."""

import json
import socket
import subprocess

import grpc
import pytest

from ebpf_agent.assembly import methods
from ebpf_agent.deciders.question import DeciderError
from tests.gateways import APPROVED, REJECTED, Agent, RealGateway, eventually, free_address
from tools.programs.assembly import NATS, PYTHON

pytestmark = pytest.mark.slow

DEPLOY = {"target": "/opt/bin/deploy", "args": ("deploy", "now")}


def test_verdicts(host, real):
    host.start(real.address)
    for op, target, allowed in [
        ("exec", "/usr/bin/l\udcffs", True),
        ("read", "/srv/data", True),
        ("write", "/srv/data", False),
        ("connect", "good.example.com:443", True),
        ("connect", "127.0.0.1:80", True),
        ("connect", "[::1]:80", True),
        ("connect", "/run/some.sock", True),
        ("connect", "bad.example.com:443", False),
        ("listen", "127.0.0.1:80", False),
    ]:
        assert host.ask(op, target).allowed == allowed, target
    assert host.ask(agent=Agent(real.address).did).allowed
    assert host.ask("connect", "bad.example.com:443").reason == "host not in network allowlist"
    redact = host.ask(args=("mail", "someone@example.com"))
    assert not redact.allowed and "redacted" in redact.reason
    with pytest.raises(DeciderError, match="no host name"):
        host.ask("connect", "good.example.com/.bad.example.com:443")


def test_approvals(host, real):
    host.start(real.address)
    person = Agent(real.address).register()
    for decision in APPROVED, REJECTED:
        asked = host.begin_asking(**DEPLOY)
        [approval] = eventually(person.pending)
        assert not asked.done()
        person.decide(approval, decision)
        answer = asked.result(20)
        assert (answer.allowed, answer.approval) == (decision == APPROVED, approval)
    many = [host.begin_asking(**DEPLOY) for _ in range(200)]
    eventually(lambda: len(person.pending()) == 200)
    decisions = {id: (APPROVED, REJECTED)[n % 2] for n, id in enumerate(person.pending())}
    for approval, decision in decisions.items():
        person.decide(approval, decision)
    answers = [each.result(20) for each in many]
    assert {a.approval: APPROVED if a.allowed else REJECTED for a in answers} == decisions
    host.configure(real.address, approval_timeout=0.2)
    with pytest.raises(DeciderError, match="nobody decided"):
        host.ask(**DEPLOY)


def test_an_approval_that_expires_at_the_gateway(host, tmp_path):
    with RealGateway(tmp_path / "gateway", approval_seconds=1) as real:
        host.start(real.address)
        with pytest.raises(DeciderError, match="expired"):
            host.ask(**DEPLOY)


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_restart_of_the_gateway(host, real, how):
    relay = free_address()
    host.start(real.address, relay=relay)
    Agent(relay).register()
    held = host.begin_asking(**DEPLOY)
    [approval] = eventually(Agent(real.address).register().pending)
    assert host.ask().allowed  # by when the PENDING has arrived
    getattr(real.process, how)()
    real.process.wait(20)  # which our streams must not prevent
    host.violate(target="/meanwhile")
    asked = host.begin_asking()
    real.start()
    assert asked.result(20).allowed
    person = Agent(real.address).register()
    person.decide(approval, APPROVED)
    assert held.result(20).allowed and held.result().approval == approval
    [report] = eventually(lambda: real.audit("PolicyViolation"))
    assert (report["event_id"], report["span_id"]) == ("n1/1", "lead: deny [r] read /meanwhile")


def test_a_restart_of_the_daemon_keeps_its_did_unless_it_crashed(host, real, monkeypatch):
    key, keys = host.state_dir / "assembly/aa.key", []
    for crash in False, True, False:
        host.start(real.address)
        assert host.ask().allowed
        keys.append(key.read_bytes())
        if crash:
            monkeypatch.setattr(methods, "DEREGISTER", methods.HEARTBEAT)
        host.stop()
    assert keys[0] == keys[1] != keys[2] and key.stat().st_mode & 0o777 == 0o600


def test_the_sdk_registers_through_the_relay(host, real, tmp_path):
    relay = free_address()
    host.start(real.address, relay=relay)
    script = f"""
from agent_assembly import init_assembly
assert init_assembly("http://{relay}", agent_id="lead", team_id="t", mode="sdk-only").registered
"""
    env = {"HOME": tmp_path, "AA_GATEWAY_ENDPOINT": f"http://{relay}"}
    with subprocess.Popen([PYTHON, "-c", script], env=env) as sdk:
        assert sdk.wait() == 0
    [(pid, registration)] = host.proved
    assert (pid, registration.name, registration.team) == (sdk.pid, "lead", "t")


def test_the_gateways_refusals_pass_through_the_relay(host, real):
    relay = free_address()
    host.start(real.address, relay=relay)
    assert host.ask().allowed
    stranger = Agent(relay)
    for _ in range(300):
        with pytest.raises(grpc.RpcError, match="missing credential token"):
            stranger.send(methods.REPORT.path, bytes(50_000))
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        stranger.register(possession_proof=bytes(64))
    assert not host.proved


def test_suspensions(host, real, caplog):
    relay = free_address()
    host.start(real.address, relay=relay)
    parent = Agent(relay, "other").register()
    child = Agent(relay, "other").register(parent_agent_id=parent.did)
    spender = Agent(relay, "third").register()
    parent.call(methods.DEREGISTER, parent.credential)
    eventually(lambda: host.frozen == {2})
    spender.overspend()
    eventually(lambda: host.frozen == {2, 3})
    assert spender.call(methods.HEARTBEAT, spender.credential).should_suspend
    host.assert_keeps_none([parent.token, child.token, spender.token], caplog)


def test_after_a_restart_the_node_sees_its_own_team(host, real):
    relay = free_address()
    host.start(real.address, relay=relay)
    parent = Agent(real.address).register()
    Agent(relay).register(parent_agent_id=parent.did)
    outsider = Agent(relay, "other").register()
    host.stop()
    host.start(real.address, relay=relay)
    parent.call(methods.DEREGISTER, parent.credential)
    eventually(lambda: host.frozen == {1})
    assert [e["agent"] for e in eventually(lambda: host.events("unwatched"))] == [outsider.did]
    real.kill()
    real.start()  # and has forgotten the suspension
    eventually(lambda: not host.frozen)


def test_an_operators_halts(host, tmp_path):
    relay, port = free_address(), int(free_address().rpartition(":")[2])

    def publish(agent, signal):
        """As the gateway's REST server does."""
        order = {"org_id": "", "team_id": "t", "agent_id": agent.did, "global": False}
        body = json.dumps(order | {"op_id": f"agent:{agent.did}", "signal": signal})
        subject = f"assembly.opcontrol.t.{agent.did.replace(':', '_3A')}"
        with socket.create_connection(("127.0.0.1", port)) as bus, bus.makefile() as replies:
            bus.sendall(f"PUB {subject} {len(body)}\r\n{body}\r\nPING\r\n".encode())
            assert "PONG\n" in replies

    command = [NATS, "-js", "-sd", tmp_path / "nats", "-a", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as nats:
        try:
            assert any(b"Server is ready" in line for line in nats.stderr)
            url = f"nats://127.0.0.1:{port}"
            with RealGateway(tmp_path / "gateway", AA_OPCONTROL_NATS_URL=url) as real:
                host.start(real.address, relay=relay)
                Agent(relay).register()
                agent = Agent(relay).register()
                eventually(lambda: publish(agent, 1) or host.frozen == {2})
                publish(agent, 2)
                eventually(lambda: not host.frozen)
                publish(agent, 3)
                eventually(lambda: host.killed == {2})
        finally:
            nats.kill()
