"""No fault loses a stored event, hides a loss, or lets a denied operation through."""

import json
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from errno import EACCES

import pytest

from bench.probe import DIRECTORY
from ebpf_agent.api import client
from tests.kernel.decider import ask
from tests.kernel.harness import deny_file, make, read, spawn, until
from tests.logs import check

KEY, NOTE, GATED = (DIRECTORY / name for name in ("key", "note", "gated"))


@pytest.fixture
def attacked(daemon, decider, tmp_path):
    """The daemon, while an agent keeps trying a denied file. Afterwards the accounts must agree."""
    ask(daemon, decider, deny_file(make(KEY)), {"file": {"path": make(GATED)}}, timeout=2)
    make(NOTE)
    stop = tmp_path / "stop"

    def hammer():
        results = Counter()
        while not stop.exists():
            results[read(KEY), read(NOTE)] += 1
            time.sleep(0.01)
        return results

    def own_events():
        """Not by their time, since the clock may have been set back."""
        with client.connect() as api:
            batches = api.events(agent=agent.record["instance"])
            return [json.loads(line) for batch in batches for line in batch]

    lost = daemon.call("status").events_lost
    with daemon.agent(hammer, id="hammer") as agent:
        agent.start_step()
        shown = until(lambda: len(found := own_events()) > 20 and found)
        yield daemon
        stop.touch()
        results = agent.result()
        events, lost = own_events(), daemon.call("status").events_lost - lost
    assert set(results) == {(EACCES, 0)}
    assert events[: len(shown)] == shown
    assert sum(each["count"] for each in daemon.events(op="gap")) == lost
    stored = sum(each["count"] for each in events if each["target"] == str(KEY))
    assert results.total() - lost <= stored <= results.total()


@pytest.fixture(scope="module", autouse=True)
def whole_chain(running_daemon):
    yield
    assert check(running_daemon.state_dir / "events.db").records


def test_the_daemon_is_killed_at_random(attacked):
    print("seed", seed := random.randrange(1000))
    chance = random.Random(seed)
    for _ in range(2):
        time.sleep(chance.uniform(0, 2))
        shown = attacked.events()
        attacked.stop(signal.SIGKILL)
        attacked.launch()  # and this one while it starts
        time.sleep(chance.uniform(0, 12))
        attacked.stop(signal.SIGKILL)
        attacked.start()
        assert attacked.events()[: len(shown)] == shown
    assert not attacked.events(op="gap")


def test_the_disk_is_full(attacked):
    def resize(size):
        subprocess.run(["mount", "-o", f"remount,size={size}", attacked.state_dir], check=True)

    lost = attacked.call("status").events_lost
    resize(shutil.disk_usage(attacked.state_dir).used + (1 << 20))
    try:
        # SQLite has some room of its own, which long records use up sooner.
        with attacked.agent(*[lambda: spawn("true", "x" * 60_000)] * 1000) as filler:
            while attacked.call("status").events_lost == lost:
                filler.step()
        time.sleep(2)
    finally:
        resize("1g")


def test_a_decider_hangs(attacked, decider):
    assert attacked.run(lambda: [read(GATED) for _ in range(3)]) == [EACCES] * 3
    assert decider.seen


def test_a_subscriber_is_stuck(attacked):
    follow = ["ebpf-agent", "events", "--follow", "--json", "--since", "1s"]
    with subprocess.Popen(follow, stdout=subprocess.PIPE) as subscriber:
        try:
            assert subscriber.stdout.readline()
            subscriber.send_signal(signal.SIGSTOP)
            before = attacked.megabytes()
            assert attacked.run(lambda: {spawn("true", "x" * 60_000) for _ in range(100)}) == {0}
            assert len(attacked.events(op="exec")) >= 100
            assert attacked.megabytes() < before + 20
        finally:
            subscriber.kill()
    assert not attacked.events(op="gap")


def test_the_clock_is_stepped(attacked):
    def step(seconds):
        time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)

    year = 365 * 86400
    for seconds in year, -2 * year, year:
        step(seconds)
        time.sleep(3)
