"""The audit log of a real daemon, which is killed and runs out of disk."""

import errno
import itertools
import os
import re
import signal
import subprocess
import time
from contextlib import closing, suppress
from functools import partial
from urllib.request import urlopen

import pytest

from ebpf_agent.audit.store import Store
from ebpf_agent.errors import Error
from tests.kernel.harness import cli, deny_file, make, read, until
from tests.logs import check, event, ids

METRICS = "127.0.0.1:9464"


@pytest.fixture
def disk(tmp):
    (disk := tmp / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))


@pytest.fixture
def exporting(daemon, disk, tmp, monkeypatch):
    """The daemon with its log on the small disk, and its stdout in `tmp/stdout`."""
    daemon.stop()
    with monkeypatch.context() as patch, open(tmp / "stdout", "ab") as stdout:
        patch.setattr(daemon, "state_dir", disk / "state")
        patch.setenv("EBPF_AGENT_EXPORT_STDOUT", "1")
        patch.setenv("EBPF_AGENT_METRICS_ADDRESS", METRICS)

        def start(start=daemon.start):
            with monkeypatch.context() as briefly:
                briefly.setattr(subprocess, "Popen", partial(subprocess.Popen, stdout=stdout))
                start()

        patch.setattr(daemon, "start", start)
        daemon.start()
        yield daemon
        daemon.stop()


def test_a_log_opens_on_a_full_disk_and_recovers(disk):
    with closing(Store(path := disk / "events.db")) as store:
        store.append([event()])
    fill(disk)
    with closing(Store(path)) as store:
        with pytest.raises(Error, match="disk is full"):
            store.append([event()])
        assert (ids(store), check(path)) == ([1], (1, 0))
        os.unlink(disk / "filler")
        store.append([event()])
    assert check(path) == (2, 0)


@pytest.mark.slow
def test_sigkill_and_a_full_disk_lose_nothing_unaccounted(exporting, disk, tmp):
    daemon, keys = exporting, [make(tmp / "keys" / str(number)) for number in range(300)]
    daemon.rules(deny_file(f"{tmp}/keys/*"))

    def flood():
        for key in itertools.cycle(keys):
            read(key)
            time.sleep(0.001)

    with daemon.agent(flood) as agent:
        agent.start_step()
        shown = until(lambda: len(found := daemon.events()) > 500 and found)
        daemon.stop(signal.SIGKILL)
    assert check(daemon.state_dir / "events.db").records >= len(shown)

    daemon.start()
    assert daemon.events()[: len(shown)] == shown
    before = daemon.call("status").events_lost
    fill(disk)
    with daemon.agent(*[lambda: {read(key) for key in keys}] * 50) as agent:
        while daemon.call("status").events_lost == before:  # SQLite has some space of its own
            assert agent.step() == {errno.EACCES}
        assert agent.step() == {errno.EACCES}
        assert daemon.events()[: len(shown)] == shown
        os.unlink(disk / "filler")
        lost = daemon.call("status").events_lost
    assert sum(each["count"] for each in daemon.events(op="gap")) == lost - before >= len(keys)

    metrics = urlopen(f"http://{METRICS}/metrics").read().decode()
    assert f"ebpf_agent_events_lost_total {lost}.0" in metrics
    assert 'ebpf_agent_events_total{enforced="true",op="read",verdict="deny"}' in metrics
    assert urlopen(f"http://{METRICS}/readyz").status == 200

    last = daemon.events()[-1]["id"]
    until(lambda: b'{"id":%d,' % last in (tmp / "stdout").read_bytes())
    assert daemon.stop() == 0
    result = cli("audit", "verify", "--state-dir", daemon.state_dir, "--checkpoint", tmp / "stdout")
    assert result.returncode == 0, result.stderr
    # SIGKILL may have cut a line short.
    exported = set(map(int, re.findall(r'\{"id":(\d+),', (tmp / "stdout").read_text())))
    assert exported == set(range(1, check(daemon.state_dir / "events.db").records + 1))
