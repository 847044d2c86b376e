"""`freeze`, `thaw`, `quarantine`, `release`, and `kill` against a tree that resists."""

import ctypes
import mmap
import os
import signal
import socket
import struct
import subprocess
import time
from contextlib import suppress
from errno import EACCES
from pathlib import Path

import pytest

from ebpf_agent.agents.cgroups import FREEZER
from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import NotFoundError
from tests.kernel.harness import (
    ALICE,
    BOB,
    Died,
    attempt,
    cli,
    make,
    read,
    spawn,
    until,
    write,
)

CGROUPS = Path("/sys/fs/cgroup")


class Pulse:
    """Shared memory that changes whenever one of the processes runs, with no hook involved."""

    def __init__(self):
        self._memory = mmap.mmap(-1, 8)

    def beat(self):
        self._memory[:] = time.monotonic_ns().to_bytes(8)

    def beat_for_ever(self):
        while True:
            self.beat()
            time.sleep(0.01)

    def wait(self):
        before = self._memory[:]
        until(lambda: self._memory[:] != before)

    def is_still(self):
        before = self._memory[:]
        time.sleep(0.5)
        return self._memory[:] == before


def fork_loop(pulse):
    """Four chains, in which each process forks and exits, so they never grow."""
    for _ in range(4):
        if not os.fork():
            while True:
                pulse.beat()
                with suppress(OSError):
                    if os.fork():
                        os._exit(0)


def keep_continuing():
    """Has a timer send this process SIGCONT every 10 ms."""
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = struct.pack("Qii48x", 0, signal.SIGCONT, 0)
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, struct.pack("4q", 0, 10**7, 0, 10**7), None) == 0


def restart(daemon):
    daemon.stop(signal.SIGKILL)
    daemon.start()


@pytest.fixture
def quarantine(daemon):
    yield lambda: daemon.call("quarantine", "tester")
    with suppress(NotFoundError):
        daemon.call("release", "tester")


def test_kill_takes_a_fork_loop(daemon):
    daemon.rules()
    pulse = Pulse()
    with daemon.agent(lambda: fork_loop(pulse)) as agent:
        agent.step()
        pulse.wait()
        daemon.call("kill", "tester")
        assert pulse.is_still()
        assert agent.wait() == Died(signal.SIGKILL)
        assert daemon.call("agents") == []


def test_freeze_holds_a_tree_that_resists(daemon):
    daemon.rules()
    pulse = Pulse()

    def resist():
        if not os.fork():
            enrol("helper", "test")
            keep_continuing()
            fork_loop(pulse)
            pulse.beat_for_ever()

    with daemon.agent(resist, lambda: spawn("true")) as agent:
        agent.step()
        pulse.wait()
        home = Path(f"/proc/{agent.pid}/cgroup").read_text()
        assert len(daemon.call("freeze", "tester").instances) == 2
        assert pulse.is_still()
        restart(daemon)
        assert pulse.is_still()
        assert cli("ps").stdout.count("frozen") == 2
        assert cli("thaw", "tester").stdout.startswith("Thawed")
        pulse.wait()
        assert agent.step() == 0
        assert Path(f"/proc/{agent.pid}/cgroup").read_text() == home
        assert cli("freeze", "tester").stdout.startswith("Froze")
        daemon.call("kill", "tester")
        assert agent.wait() == Died(signal.SIGKILL)
        assert daemon.call("agents") == []
    assert not list(CGROUPS.rglob(FREEZER))
    assert [len(daemon.events(op=op)) for op in ("freeze", "thaw")] == [2, 1]


def test_a_process_let_out_of_its_cgroup_can_do_nothing(daemon):
    daemon.rules()
    with daemon.agent(lambda: read("/etc/passwd")) as agent:
        daemon.call("freeze", "tester")
        (CGROUPS / "cgroup.procs").write_text(str(agent.pid))
        assert agent.step() == EACCES


def test_who_may_do_what(daemon, as_user):
    daemon.rules()
    freeze, thaw, quarantine, release = (
        f"api.{call}('tester@alice').processes"
        for call in ("freeze", "thaw", "quarantine", "release")
    )
    no = "ForbiddenError"
    with daemon.agent(uid=ALICE):
        assert as_user(BOB, freeze, thaw) == ["NotFoundError"] * 2
        assert as_user(ALICE, freeze, thaw, quarantine, release) == [1, 1, no, no]
        daemon.call("freeze", "tester@alice")
        assert as_user(ALICE, freeze, thaw) == [1, no]


@pytest.mark.parametrize("mode", ["enforce", "observe", "disabled"])
def test_quarantine_leaves_only_reading(daemon, quarantine, tmp, mode):
    daemon.rules(mode=mode)
    file = make(tmp / "file")
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(tmp / "socket"))
        unix.listen()
        addresses = {server: server.getsockname() for server in (tcp, unix)}

        def connect(server):
            with socket.socket(server.family) as client:
                return attempt(client.connect, addresses[server])

        def work():
            for _ in range(3):  # so that the kernel remembers what it allows
                outcome = [read(file), write(file), connect(tcp), connect(unix)]
            # Not `spawn`, which would be refused /dev/null before it came to the exec.
            return [*outcome, attempt(os.rename, file, file), attempt(subprocess.run, "/bin/true")]

        def break_out():
            return [
                attempt(socket.socket, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP),
                attempt(os.rename, file, tmp / "moved"),
                attempt(os.link, file, tmp / "link"),
                attempt(os.symlink, file, tmp / "symlink"),
                attempt(socket.create_server, ("127.0.0.1", 0)),
            ]

        with daemon.agent(tcp.close, work, work, break_out, work) as agent:
            agent.step()  # or the quarantine would end the listener that it inherited
            assert agent.step() == [0] * 6
            quarantine()
            assert agent.step() == [0, *[EACCES] * 5]
            assert agent.step() == [EACCES] * 5
            daemon.call("release", "tester")
            assert agent.step() == [0] * 6
    assert {(op, verdict, rule) for op, _, verdict, rule in daemon.violations()} == {
        (op, "deny", "quarantine") for op in ("write", "connect", "listen", "exec")
    }


def test_quarantine_ends_a_sub_agents_connection(daemon, quarantine):
    daemon.rules()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def wait_for_orders():
            enrol("helper", "test")
            with socket.create_connection(server.getsockname()) as client:
                with suppress(ConnectionError):
                    client.recv(1)
                return attempt(client.send, b"more")

        with daemon.agent(wait_for_orders) as agent:
            agent.start_step()
            with server.accept()[0] as peer:
                assert len(quarantine().instances) == 2
                assert agent.result() != 0
                with pytest.raises(ConnectionResetError):
                    peer.recv(1)


def test_quarantine_awaits_future_instances(daemon, quarantine, tmp):
    daemon.rules()
    assert quarantine().instances == []
    restart(daemon)
    with daemon.agent(lambda: write(tmp / "file")) as agent:
        assert agent.step() == EACCES
        assert "quarantined" in cli("ps").stdout
    assert daemon.run(lambda: write(tmp / "file"), id="other") == 0
    assert cli("release", "tester").returncode == 0
    assert daemon.run(lambda: write(tmp / "file")) == 0
    assert [len(daemon.events(op=op, agent="tester")) for op in ("quarantine", "release")] == [1, 1]


def test_unloading_thaws_but_keeps_the_quarantine(daemon, quarantine, tmp):
    daemon.rules()
    with daemon.agent(lambda: write(tmp / "file")) as agent:
        quarantine()
        daemon.call("freeze", "tester")
        daemon.stop()
        assert cli("unload").returncode == 0
        daemon.start()
        assert not list(CGROUPS.rglob(FREEZER))
        assert agent.step() == 0
    assert daemon.run(lambda: write(tmp / "file")) == EACCES
