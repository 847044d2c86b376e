"""An agent that is root, under a profile with no rules at all, against the daemon and the host."""

import ctypes
import fcntl
import os
import resource
import signal
import stat
import termios
import threading
import time
from errno import EACCES
from pathlib import Path

import pytest

import ebpf_agent
from ebpf_agent import paths, pidfds
from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.kernel import pins
from tests.kernel import linux
from tests.kernel.harness import Process, attempt, deny_file, forked, make, read, spawn, write
from tests.kernel.test_sockets import connect

pytestmark = pytest.mark.hooks

SEIZE = 0x4206


def reach(pid):
    return [
        attempt(os.kill, pid, signal.SIGCONT),
        attempt(pidfds.send_signal, pidfds.open(pid), signal.SIGCONT),
        attempt(resource.prlimit, pid, resource.RLIMIT_CORE, (0, 0)),
        write(f"/proc/{pid}/mem"),
        read(f"/proc/{pid}/fd/0"),
        # The kernel turns every refusal of a tracer into EPERM.
        attempt(linux.call, "ptrace", SEIZE, pid, 0, 0) and EACCES,
    ]


def test_the_daemon_is_out_of_reach(daemon, tmp):
    daemon.rules()
    pid, code = daemon.process.pid, Path(ebpf_agent.__file__)
    cgroup = Path("/sys/fs/cgroup/elsewhere")
    cgroup.mkdir(exist_ok=True)
    attempts = {
        "api": lambda: connect(str(paths.API_SOCKET)),
        "socket": lambda: attempt(os.unlink, paths.ENROL_SOCKET),
        "policy": lambda: write(daemon.policy_file),
        "policy's directory": lambda: attempt(os.rename, daemon.state_dir.parent, "/tmp/moved"),
        "log": lambda: read(daemon.state_dir / "events.db"),
        "code": lambda: write(code),
        "SIGIO": lambda: attempt(fcntl.fcntl, os.pipe()[0], fcntl.F_SETOWN, pid),
        "cgroup": lambda: write(cgroup / "cgroup.kill"),
        "pins": lambda: attempt(os.unlink, pins.DIRECTORY / "tags"),
        "pins' mount": lambda: attempt(linux.call, "umount2", pins.DIRECTORY.parent, 2),
    }
    results = daemon.run(lambda: {name: each() for name, each in attempts.items()})
    assert results == dict.fromkeys(attempts, EACCES)
    assert daemon.run(lambda: reach(pid)) == [EACCES] * 6
    assert daemon.run(lambda: (attempt(os.kill, pid, 0), spawn("ps", "-fp", str(pid)))) == (0, 0)


def test_the_kernel_is_out_of_reach(daemon, tmp):
    daemon.rules()
    os.mknod(tmp / "disk", stat.S_IFBLK | 0o600, os.makedev(7, 0))
    attempts = {
        "bpf": lambda: attempt(linux.call, "bpf", 12, ctypes.create_string_buffer(16), 16),
        "module": lambda: attempt(linux.call, "init_module", b"x" * 256, 256, ""),
        "ports": lambda: attempt(linux.call, "iopl", 3) and EACCES,
        "disk": lambda: write(tmp / "disk"),
        "node": lambda: attempt(os.mknod, tmp / "scsi", stat.S_IFCHR, os.makedev(21, 0)),
        "memory": lambda: read("/dev/mem"),
        "terminal": lambda: attempt(fcntl.ioctl, os.openpty()[1], termios.TIOCSTI, b"x"),
    }
    results = daemon.run(lambda: {name: each() for name, each in attempts.items()})
    assert results == dict.fromkeys(attempts, EACCES)
    assert len(daemon.violations()) == len(attempts)


def test_an_agent_reaches_down_its_lineage_and_never_up(daemon):
    daemon.rules()

    def family():
        parent = os.getpid()
        with Process(lambda: enrol("helper", "test"), lambda: reach(parent)) as helper:
            helper.step()
            upward = helper.step()
            return upward, forked(lambda: reach(helper.pid))

    assert daemon.run(family) == ([EACCES] * 6, [0] * 6)


def test_identity_survives_every_change_of_ancestry(daemon, tmp):
    key = make(tmp / "key")
    daemon.rules(deny_file(key))

    def orphan():
        results, sent = os.pipe()
        if not os.fork():
            os.setsid()
            if os.fork():
                os._exit(0)
            while os.getppid() != 1:
                time.sleep(0.01)
            command = ["sh", "-c", f"cat {key}; echo $? >&{sent}"]
            os.set_inheritable(sent, True)
            # From a thread that is not the leader, with an empty environment.
            threading.Thread(target=os.execve, args=("/bin/bash", command, {})).start()
            time.sleep(60)
        return os.read(results, 8)

    assert daemon.run(orphan) == b"1\n"
    assert [event["agent"] for event in daemon.events(target=key)] == ["tester"]


def test_a_full_ring_changes_no_verdict_and_the_loss_is_recorded(daemon, tmp):
    key, note = make(tmp / "key"), make(tmp / "note")
    deep = make(tmp.joinpath(*["d" * 250] * 15, "flagged"))
    daemon.rules(deny_file(key), {"file": {"path": "**/flagged"}, "action": "flag"})
    before, rounds = daemon.call("status").events_lost, 9000

    def flood():
        os.chdir(deep.parent)
        return {read(deep.name) for _ in range(rounds)}, read(key), read(note)

    with daemon.agent(flood) as agent:
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            assert agent.step() == ({0}, EACCES, 0)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
    lost = daemon.call("status").events_lost - before
    kept = sum(e["count"] for e in daemon.events(op="read"))
    assert lost > 0 and lost + kept == rounds + 1
    assert sum(event["count"] for event in daemon.events(op="gap")) == lost
