"""The daemon with Agent Assembly's real gateway and real SDK."""

import errno
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ebpf_agent.assembly import methods
from ebpf_agent.proto import assembly_pb2 as pb
from tests.gateways import APPROVED, REJECTED, Agent, FakeGateway, RealGateway, free_address
from tests.kernel.harness import (
    ALICE,
    Died,
    Refused,
    attempt,
    deny_file,
    make,
    read,
    spawn,
    until,
    write,
)
from tools.programs.assembly import PYTHON

pytestmark = pytest.mark.slow

# It registers, says so, and then reads whatever file it is told to.
SDK_AGENT = """
import subprocess, sys
from agent_assembly import init_assembly
url, name, parent = sys.argv[1:]
options = dict(agent_id=name, team_id="t", parent_agent_id=parent or None, mode="sdk-only")
print(init_assembly(url, **options).registered, flush=True)
for line in sys.stdin:
    try:
        print(open(line.strip()).read(), flush=True)
    except PermissionError:
        print("refused", flush=True)
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with RealGateway(tmp_path_factory.mktemp("gateway")) as real:
        yield real


@pytest.fixture(autouse=True)
def no_gateway_afterwards(daemon):
    yield
    daemon.end_agents()
    until(lambda: not daemon.call("agents"))
    daemon.load("version: 1")


def decider(gateway, **more):
    return {"kind": "assembly", "address": gateway.address, "team": "t", "timeout": 30, **more}


def use(daemon, gateway, action, *targets, **more):
    rules = [
        {"id": f"r{n}", **target, "action": action, "decider": "aa"}
        for n, target in enumerate(targets)
    ]
    daemon.profiles(test={"rules": rules}, deciders={"aa": decider(gateway, **more)})


def dial(host):
    return attempt(socket.socket(type=socket.SOCK_DGRAM).sendto, b"", (host, 9))


def test_review(daemon, gateway, tmp):
    file = make(tmp / "file")
    use(daemon, gateway, "review", {"file": {"path": file}})
    with daemon.agent(lambda: read(file), lambda: (write(file), time.sleep(60))) as agent:
        assert agent.step() == 0
        assert agent.step() == Died(signal.SIGKILL)
    [event] = until(lambda: daemon.events(verdict="kill"))
    assert (event["op"], event["decider"]) == ("write", "aa") and "capability" in event["reason"]
    reported = lambda: [each.get("span_id") for each in gateway.audit("PolicyViolation")]  # noqa: E731
    until(lambda: f"tester: kill [r0] write {file}" in reported())


def test_ask(daemon, gateway, tmp):
    file = make(tmp / "file")
    targets = {"file": {"path": file}}, {"connect": {"port": 9}}, {"exec": {"program": "**/touch"}}
    use(daemon, gateway, "ask", *targets)
    assert daemon.run(lambda: (read(file), write(file))) == (0, errno.EACCES)
    assert daemon.run(lambda: (dial("127.0.0.1"), dial("127.0.0.2"))) == (0, errno.EACCES)
    person = Agent(gateway.address).register()
    for decision, outcome in (REJECTED, Refused(errno.EACCES)), (APPROVED, 0):
        with daemon.agent(lambda: spawn("/usr/bin/touch", tmp / "deployed")) as agent:
            agent.start_step()
            [approval] = until(person.pending)
            assert not (tmp / "deployed").exists()
            person.decide(approval, decision)
            assert agent.result() == outcome
        [event] = until(lambda: daemon.events(op="exec", approval=approval))  # noqa: B023
        assert event["verdict"] == ("allow" if decision == APPROVED else "deny")
    assert (tmp / "deployed").exists()


def test_ask_a_gateway_that_is_slow_down_restarted_or_mad(daemon, gateway, tmp):
    file = make(tmp / "file")
    rule = {"file": {"path": file}}

    def refusal():
        assert daemon.run(lambda: read(file)) == errno.EACCES
        return daemon.events(op="read", verdict="deny")[-1]["reason"]

    use(daemon, gateway, "ask", rule)
    assert daemon.run(lambda: read(file)) == 0
    use(daemon, gateway, "ask", rule, timeout=1)
    gateway.process.send_signal(signal.SIGSTOP)
    assert "timed out" in refusal()
    gateway.kill()
    assert "can't be reached" in refusal()
    gateway.start()
    use(daemon, gateway, "ask", rule)
    assert daemon.run(lambda: read(file)) == 0
    with FakeGateway() as fake:
        fake.script[methods.CHECK.path] = b"\xff\xff"
        use(daemon, fake, "ask", rule)
        assert "malformed" in refusal()


class SdkAgent(subprocess.Popen):
    def __init__(self, relay, name, parent=""):
        url = f"http://{relay}"
        super().__init__(
            [PYTHON, "-c", SDK_AGENT, url, name, parent],
            env={"HOME": "/root", "AA_GATEWAY_ENDPOINT": url},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            bufsize=1,
        )

    def hear(self):
        return self.stdout.readline().strip()

    def read(self, path):
        print(path, file=self.stdin)
        return self.hear()

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)


def test_the_sdk_with_a_parent_and_a_child(daemon, gateway, tmp):
    relay, secret = free_address(), make(tmp / "secret")
    policy = {
        "version": 1,
        "profiles": {"strict": {"rules": [deny_file(str(secret), id="no")]}},
        "agents": [{"id": "leads", "profile": "strict", "match": {"name": "lead"}}],
        "deciders": {"aa": decider(gateway, relay=relay)},
    }
    daemon.load(json.dumps(policy))
    listed = lambda name: next(a for a in daemon.call("agents") if a.name == name)  # noqa: E731
    # The SDK never deregisters, so its parent is one that can.
    boss = Agent(gateway.address).register()
    with SdkAgent(relay, "lead", boss.did) as lead:
        assert lead.hear() == "True"
        did = listed("lead").id
        with SdkAgent(relay, "helper", did) as helper:
            assert helper.hear() == "True"
            parent, child = listed("lead"), listed("helper")
            assert did.startswith("did:key:z6Mk") and list(child.lineage) == [did, child.id]
            for agent, process in (parent, lead), (child, helper):
                assert (agent.identity, agent.team, agent.wrapped) == ("proven", "t", True)
                assert list(agent.pids) == [process.pid]
            assert helper.read(secret) == helper.read(make("/root/.ssh/id_rsa")) == "refused"
            assert lead.read(make("/root/.aasm/identity/its-next-agent.key")) == "content"
            assert daemon.events(agent=child.id, pid=helper.pid, rule="no", verdict="deny")

            boss.call(methods.DEREGISTER, boss.credential)
            until(lambda: all(map(is_frozen, [lead.pid, helper.pid])))
            [event] = daemon.events(op="suspend", agent=did)
            assert event["reason"] == "Suspended by Agent Assembly's gateway."

            # Each forgets something: the daemon its tokens, the gateway the suspension.
            daemon.stop(signal.SIGKILL)
            daemon.start()
            assert listed("helper").frozen
            gateway.kill()
            gateway.start()
            assert lead.read(make(tmp / "plain")) == helper.read(tmp / "plain") == "content"
            assert daemon.events(op="resume", agent=did)


def is_frozen(pid):
    group = Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")
    events = Path("/sys/fs/cgroup", group, "cgroup.events")
    return events.exists() and "frozen 1" in events.read_text()


def test_a_kill_ends_the_tree_and_no_agent_approves(daemon):
    relay = free_address()
    script = f"""
import subprocess, sys
from ebpf_agent.api.enrol_client import enrol
from tests.gateways import Agent, methods
agent = Agent({relay!r})
import os; os.setuid({ALICE})
enrol("outer", "baseline")
agent.register()
try:
    agent.send(methods.DECIDE_PATH, b"")
except Exception as error:
    print(error.details(), flush=True)
subprocess.run(["sleep", "600"], close_fds=True)
"""
    with FakeGateway() as fake:
        daemon.profiles(deciders={"aa": decider(fake, relay=relay)})
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
            assert b"may not decide" in process.stdout.readline()
            [inner] = [each for each in daemon.call("agents") if each.identity == "proven"]
            assert (inner.parent, inner.user) == ("outer@alice", "alice")
            until(lambda: fake.send(methods.CONTROL, pb.ControlCommand(kill={"reason": "rogue"})))
            assert process.wait(60) == -signal.SIGKILL
        until(lambda: not daemon.call("agents"))
    assert daemon.events(op="kill", reason="Killed by Agent Assembly's gateway: rogue.")
    kept = b"".join(path.read_bytes() for path in daemon.state_dir.rglob("*") if path.is_file())
    assert len(fake.tokens) == 2 and not any(token.encode() in kept for token in fake.tokens)
