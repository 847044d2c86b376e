import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from ebpf_agent.agents.instance import Registration
from ebpf_agent.assembly import methods
from ebpf_agent.assembly.methods import CONTROL, HALTS
from ebpf_agent.errors import Error
from ebpf_agent.proto import assembly_pb2 as pb
from tests.gateways import Agent, connect, eventually, free_address


@pytest.fixture
def relay(host, fake):
    address = free_address()
    host.start(fake.address, relay=address)
    return address


def whole(handler):
    handler.whole = True
    return handler


def test_calls_pass_unchanged(fake, relay):
    seen = {}

    @whole
    def echo(requests, context):
        seen.update(context.invocation_metadata(), left=context.time_remaining())
        context.send_initial_metadata([("first", "1")])
        yield from requests
        context.set_trailing_metadata([("last-bin", b"\0\xff")])
        context.abort(grpc.StatusCode.DATA_LOSS, "100% naïve")

    fake.script["/any.Service/Echo"] = echo
    messages = [b"a", b"", os.urandom(3 << 20), b"\xff"]
    sent = [("x-aa-credential-token", "mine"), ("odd-bin", b"\0")]
    call = connect(relay).stream_stream("/any.Service/Echo")(iter(messages), 50, sent)
    assert [next(call) for _ in messages] == messages
    assert (call.code(), call.details()) == (grpc.StatusCode.DATA_LOSS, "100% naïve")
    assert list(call.initial_metadata()) == [("first", "1")]
    assert list(call.trailing_metadata()) == [("last-bin", b"\0\xff")]
    assert dict(sent).items() <= seen.items() and 30 < seen["left"] < 52


def test_an_early_refusal_keeps_its_status(fake, relay):
    refuse = whole(lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "who?"))
    fake.script["/any.Service/Refuse"] = refuse
    call = connect(relay).unary_unary("/any.Service/Refuse")
    with ThreadPoolExecutor(8) as pool:
        codes = pool.map(lambda size: call.future(bytes(size)).code(), [1, 100_000] * 100)
    assert set(codes) == {grpc.StatusCode.UNAUTHENTICATED}


def test_a_caller_that_leaves_ends_its_call(fake, relay):
    call = connect(relay).unary_stream(HALTS.path)(b"\xff")
    call.initial_metadata()
    assert eventually(lambda: fake.send(HALTS, b"\xff")) and next(call) == b"\xff"
    call.cancel()
    eventually(lambda: not fake.send(HALTS, b""))


@pytest.mark.parametrize("address", ["127.0.0.1", "[::1]", "unix"])
def test_a_registration_binds_the_process_that_made_it(host, fake, tmp_path, caplog, address):
    relay = f"unix:{tmp_path}/relay" if address == "unix" else free_address(address)
    host.start(fake.address, relay=relay)
    script = f"""
from tests.gateways import Agent
fields = dict(parent_agent_id="did:key:p", delegation_reason="why" * 999, spawned_by_tool="tool")
print(Agent({relay!r}).register(name="helper", **fields).did)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        did = child.stdout.read().decode().strip()
    expected = Registration(did, "helper", "", "t", "did:key:p", ("why" * 99)[:256], "tool")
    assert host.proved == [(child.pid, expected)]
    host.assert_keeps_none(fake.tokens, caplog)


def test_proven_is_earned_even_from_a_lax_gateway(host, fake, relay):
    victim = Agent(relay)
    Agent(relay).register(agent_id=victim.id)
    Agent(relay).register(agent_id=victim.id, public_key=victim.public.hex())
    Agent(relay).register(public_key="zz")
    fake.script[methods.REGISTER.path] = lambda _, c: c.abort(grpc.StatusCode.ALREADY_EXISTS, "")
    with pytest.raises(grpc.RpcError):
        Agent(relay).register()
    assert not host.proved
    causes = [event["reason"].rpartition(": ")[2] for event in host.events("register")]
    assert causes == [
        "its DID belongs to another key.",
        *["its key did not sign the challenge."] * 2,
    ]


def test_a_shared_socket_binds_nobody(host, relay):
    agent = Agent(relay)
    agent.call(methods.HEARTBEAT, pb.Credential())
    shared = []
    for entry in Path("/proc/self/fd").iterdir():
        with (
            suppress(OSError, IndexError),
            socket.fromfd(int(entry.name), socket.AF_INET6, 0) as copy,
        ):
            if relay.endswith(f":{copy.getpeername()[1]}"):
                shared.append(int(entry.name))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=shared):
        assert agent.register().token
        with pytest.raises(grpc.RpcError, match="may not decide"):
            agent.send(methods.DECIDE_PATH, b"")
    assert not host.proved
    assert "2 processes hold" in host.events("register")[0]["reason"]


def test_no_agent_decides_an_approval(host, fake, relay):
    agent = Agent(relay)
    agent.send(methods.DECIDE_PATH, b"")
    host.tagged = True
    for path in methods.DECIDE_PATH, f"{methods.DECIDE_PATH}?":
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            agent.send(path, b"")
    assert sum("Decide" in path for path, _, _ in fake.calls) == 1


def test_a_bad_relay_refuses_the_policy_and_leaves_the_old_one(host, fake, relay, tmp_path):
    (tmp_path / "file").write_text("precious")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, cause in [
            ("0.0.0.0:50051", "this node alone"),
            (fake.address, "an address of its own"),
            (f"127.0.0.1:{taken.getsockname()[1]}", "already in use"),
            (f"unix:{tmp_path}/file", "already in use"),
        ]:
            with pytest.raises(Error, match=cause):
                host.configure(fake.address, relay=address)
    assert (tmp_path / "file").read_text() == "precious"
    assert Agent(relay).register().token
    host.configure(fake.address, relay=relay, team="other")
    eventually(lambda: fake.requests(methods.REGISTER)[-1].agent_id.team_id == "other")
    assert Agent(relay).register().token
    host.configure(fake.address)
    port = int(relay.rpartition(":")[2])
    eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)))


def test_commands_on_the_control_stream(host, fake, relay):
    agent = Agent(relay).register()
    eventually(lambda: fake.send(CONTROL, pb.ControlCommand(suspend={"reason": "too dear"})))
    eventually(lambda: host.frozen)
    # An agent's own stream takes the place of ours, and is read in passing.
    own = agent.channel.unary_stream(CONTROL.path)(agent.credential.SerializeToString())
    eventually(lambda: len(fake.requests(CONTROL)) == 2)
    eventually(lambda: sum(c.is_active() for p, _, c in fake.streams if p == CONTROL.path) == 1)
    eventually(lambda: fake.send(CONTROL, pb.ControlCommand(resume={})))
    assert pb.ControlCommand.FromString(next(own)).HasField("resume")
    eventually(lambda: not host.frozen)
    own.cancel()
    eventually(lambda: len(fake.requests(CONTROL)) == 3)
    eventually(lambda: fake.send(CONTROL, pb.ControlCommand(kill={"reason": "rogue"})))
    eventually(lambda: host.killed == {1})
    assert [host.events(op)[0]["reason"] for op in ("suspend", "resume", "kill")] == [
        "Suspended by Agent Assembly's gateway: too dear.",
        "Resumed by Agent Assembly's gateway.",
        "Killed by Agent Assembly's gateway: rogue.",
    ]


def test_a_halt_of_one_tool_call_is_left_to_the_sdk(host, fake, relay):
    agent = Agent(relay).register()
    eventually(lambda: fake.send(HALTS, pb.OpControlMessage(op_id="t:s", signal="TERMINATE")))
    fake.send(HALTS, pb.OpControlMessage(op_id=f"agent:{agent.did}", signal="PAUSE"))
    eventually(lambda: host.frozen)
    assert not host.killed


def set_status(host, fake, agent, status):
    op = "suspend" if status == "suspended" else "resume"
    count = len(host.events(op))
    fake.status[agent.topology_id] = status
    eventually(lambda: len(host.events(op)) > count)
    host.do(time.sleep, 0)  # the rest of that step


def test_a_resume_lifts_only_its_own_suspension(host, fake, relay):
    parent = Agent(relay).register()
    child = Agent(relay).register(parent_agent_id=parent.did)
    for agent, status, frozen in [
        (child, "suspended", {2}),
        (parent, "suspended", {1, 2}),
        (parent, "active", {2}),
        (parent, "suspended", {1, 2}),
        (child, "active", {1, 2}),
        (parent, "active", set()),
    ]:
        set_status(host, fake, agent, status)
        assert host.frozen == frozen


@pytest.mark.parametrize("first", ["person", "gateway"])
def test_a_persons_freeze_outlasts_a_resume(host, fake, relay, first):
    agent = Agent(relay).register()
    steps = [
        lambda: host.do(host.freeze, "i1", 0),
        lambda: set_status(host, fake, agent, "suspended"),
    ]
    for step in steps if first == "person" else reversed(steps):
        step()
    set_status(host, fake, agent, "active")
    assert host.frozen == {1} and "A person froze it" in host.events("resume")[0]["reason"]


def test_a_suspension_outlasts_the_daemon(host, fake, relay):
    agent = Agent(relay).register()
    set_status(host, fake, agent, "suspended")
    host.stop()
    host.start(fake.address, relay=relay)
    set_status(host, fake, agent, "active")
    assert not host.frozen and len(host.events("suspend")) == 1
