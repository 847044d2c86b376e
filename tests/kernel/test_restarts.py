"""Enforcement does not depend on the daemon."""

import signal
import time
from collections import Counter
from errno import EACCES

import pytest

from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.kernel import pins
from tests.kernel.harness import ALICE, Died, cli, deny_file, forked, make, read, spawn

SOAK = [pytest.mark.slow, pytest.mark.soak]


def hammer(shut, neighbour, stop):
    """Opens both files until `stop` exists, and counts the results."""
    results = Counter()
    while not stop.exists():
        results[read(shut), read(neighbour)] += 1
        time.sleep(0.005)
    return results


def test_a_killed_daemon_changes_nothing_and_its_heir_takes_over(daemon, tmp):
    key, note, trap = make(tmp / "key"), make(tmp / "note"), make(tmp / "trap")
    daemon.rules(deny_file(key), deny_file(trap, action="kill-agent"))
    with (
        daemon.agent(lambda: enrol("helper", "test"), lambda: spawn("cat", key), id="lead") as lead,
        daemon.agent(lambda: hammer(key, note, tmp / "stop"), id="hammer") as loop,
        daemon.agent(lambda: (forked(lambda: read(trap)), read(note)), id="doomed") as doomed,
        daemon.agent(id="claimant", uid=ALICE),
    ):
        helper = lead.step()
        loop.start_step()
        daemon.stop(signal.SIGKILL)
        assert lead.step() == 1
        assert doomed.step() == Died(signal.SIGKILL)
        refused = cli("run", "--id", "x", "--", "touch", tmp / "ran")
        assert refused.returncode == 125 and not (tmp / "ran").exists()
        assert len(refused.stderr.splitlines()) == 1
        daemon.start()
        make(tmp / "stop")
        results = loop.result()
        assert set(results) == {(EACCES, 0)}
        assert sum(e["count"] for e in daemon.events(agent="hammer", target=key)) == results.total()
        [event] = daemon.events(agent="lead/helper", verdict="deny")
        assert (event["instance"], event["rule"]) == (helper["instance"], "r0")
        assert daemon.call("kill", "lead").processes == 1
    assert len(list(pins.DIRECTORY.glob("programs-*"))) == 1


@pytest.mark.parametrize(
    ("restarts", "reloads"),
    [(0, 4), pytest.param(2, 6, marks=pytest.mark.slow), pytest.param(20, 200, marks=SOAK)],
)
def test_no_moment_is_unguarded(daemon, tmp, restarts, reloads):
    key, note = make(tmp / "key"), make(tmp / "note")
    daemon.rules(deny_file(key))
    with daemon.agent(lambda: hammer(key, note, tmp / "stop")) as loop:
        loop.start_step()
        for round in range(reloads):
            padding = [deny_file(tmp / f"other{n}") for n in range(round % 3)]
            daemon.rules(*padding, deny_file(key))
            if round < restarts:
                daemon.stop(signal.SIGKILL if round % 2 else signal.SIGTERM)
                daemon.start()
        make(tmp / "stop")
        assert set(loop.result()) == {(EACCES, 0)}


def test_a_second_daemon_is_refused_and_unload_leaves_nothing(daemon, tmp):
    key = make(tmp / "key")
    daemon.rules(deny_file(key))
    second = cli("daemon", "--state-dir", tmp / "state")
    assert second.returncode == 1 and "already running" in second.stderr
    with daemon.agent(lambda: read(key), lambda: read(key)) as agent:
        assert daemon.stop() == 0
        assert agent.step() == EACCES
        assert cli("unload").returncode == 0
        assert agent.step() == 0 and not pins.DIRECTORY.exists()
    daemon.start()
    assert daemon.events(op="reload")
