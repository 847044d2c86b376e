import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ebpf_agent.api.enrol_client import enrol
from tests.kernel.harness import Died, make, read, spawn, until

CEDAR = """
permit (principal, action, resource);
@reason("Not this one.") forbid (principal, action, resource)
when { context.target like "*bad*" || context.args.contains("600") || context.target like "*:9" };
"""
KILLED = Died(signal.SIGKILL)


@pytest.fixture(scope="module")
def decision_point(tmp_path_factory):
    policy = make(tmp_path_factory.mktemp("cedar") / "gate.cedar", CEDAR)
    command = ["policy", "serve", "--cedar", policy, "--listen", "127.0.0.1:19443"]
    with subprocess.Popen(
        [sys.executable, "-m", "ebpf_agent", *command], stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        yield server
        server.terminate()


def review(daemon, *targets, address="127.0.0.1:19443", timeout="30s", **more):
    rules = [
        {"id": f"r{n}", **target, "action": "review", "decider": "gate", **more}
        for n, target in enumerate(targets)
    ]
    gate = {"kind": "agentguard", "address": address, "timeout": timeout}
    daemon.profiles(test={"rules": rules}, deciders={"gate": gate})


def test_a_no_kills_the_offender_and_a_yes_leaves_it(daemon, decision_point, tmp):
    good, bad = make(tmp / "good"), make(tmp / "bad")
    review(
        daemon,
        {"file": {"path": tmp / "*"}},
        {"exec": {"program": "**/sleep"}},
        {"connect": {"port": 9}},
    )
    with daemon.agent(lambda: read(good), lambda: spawn("sleep", "600")) as innocent:
        assert innocent.step() == 0
        offences = [
            lambda: read(bad),
            lambda: socket.socket(type=socket.SOCK_DGRAM).connect(("127.0.0.1", 9)),
        ]
        for offence in offences:
            with daemon.agent(lambda: (offence(), time.sleep(60))) as offender:  # noqa: B023
                assert offender.step() == KILLED
        assert innocent.step() == -signal.SIGKILL and innocent.is_alive()
    kills = until(lambda: len(found := daemon.events(verdict="kill")) == 3 and found)
    assert [(e["op"], e["decider"], e["reason"]) for e in kills] == [
        (op, "gate", "Not this one.") for op in ("read", "connect", "exec")
    ]
    assert [event["verdict"] for event in daemon.events(target=good)] == ["allow"]


def test_on_deny(daemon, decision_point, tmp):
    bad = make(tmp / "bad")
    review(daemon, {"file": {"path": bad}}, on_deny="flag")
    with daemon.agent(lambda: read(bad)) as agent:
        assert agent.step() == 0
        until(lambda: daemon.events(verdict="flag", reason="Not this one."))
        assert agent.is_alive()
    review(daemon, {"file": {"path": bad}}, on_deny="kill-agent")
    assert daemon.run(lambda: (spawn("cat", bad), time.sleep(60))) == KILLED


def test_a_late_no_never_reaches_a_recycled_pid(daemon, decision_point, tmp):
    bad = make(tmp / "bad")
    review(daemon, {"file": {"path": bad}})
    decision_point.send_signal(signal.SIGSTOP)
    try:
        with daemon.agent(lambda: read(bad)) as offender:
            offender.step()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(offender.pid - 1))
        heir = daemon.agent()
    finally:
        decision_point.send_signal(signal.SIGCONT)
    with heir:
        assert heir.pid == offender.pid
        [event] = until(lambda: daemon.events(verdict="flag"))
        assert "already exited" in event["reason"] and heir.is_alive()


def test_a_decider_that_is_down_flags_and_kills_nothing(daemon, tmp):
    bad = make(tmp / "bad")
    review(daemon, {"file": {"path": bad}}, address="127.0.0.1:19444", timeout="500ms")
    with daemon.agent(lambda: read(bad)) as agent:
        assert agent.step() == 0
        [event] = until(lambda: daemon.events(verdict="flag"))
        assert "gave no answer" in event["reason"] and agent.is_alive()


def test_a_sub_agents_milder_review_does_not_hide_its_parents(daemon, decision_point, tmp):
    bad = make(tmp / "bad")
    rule = {"id": "r", "file": {"path": bad}, "action": "review", "decider": "gate"}
    daemon.profiles(
        test={"rules": [{**rule, "on_deny": "flag"}]},
        strict={"rules": [{**rule, "id": "s"}]},
        deciders={"gate": {"kind": "agentguard", "address": "127.0.0.1:19443", "timeout": 30}},
    )
    for parent, child in ("strict", "test"), ("test", "strict"):
        offence = lambda: (enrol("sub", child), read(bad), time.sleep(60))  # noqa: B023, E731
        assert daemon.run(offence, profile=parent) == KILLED
