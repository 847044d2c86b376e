"""Identifying a socket's peer, with SO_PEERPIDFD and as kernels before 6.5 need it."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ebpf_agent.api import dial, peers
from ebpf_agent.errors import ForbiddenError

CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1]); sys.stdin.read()"


@pytest.fixture(params=["as it comes", "without SO_PEERPIDFD"])
def peer(request, run_dir, monkeypatch):
    if request.param == "without SO_PEERPIDFD":
        monkeypatch.setattr(peers, "SO_PEERPIDFD", 9999)
    with socket.create_server(str(run_dir / "s"), family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-c", CONNECT, run_dir / "s"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            connection, _ = listener.accept()
            with connection:
                yield process, connection


def test_the_peer_is_named_and_watched(peer):
    process, connection = peer
    caller = peers.identify(connection)
    assert (caller.pid, caller.uid) == (process.pid, os.geteuid())
    assert f"Pid:\t{process.pid}\n" in Path(f"/proc/self/fdinfo/{caller.pidfd}").read_text()
    assert not peers.has_exited(caller)
    process.communicate()
    assert peers.has_exited(caller)
    os.close(caller.pidfd)


@pytest.mark.parametrize("reaped", [False, True])
def test_a_dead_peer_is_refused(peer, reaped):
    process, connection = peer
    process.stdin.close()
    os.waitid(os.P_PID, process.pid, os.WEXITED | (0 if reaped else os.WNOWAIT))
    with pytest.raises(OSError):
        peers.identify(connection)


@pytest.mark.parametrize(("uid", "accepted"), [(os.geteuid(), 0), (os.geteuid() + 1, 1e18)])
def test_a_recycled_pid_is_refused(uid, accepted):
    with pytest.raises(ProcessLookupError):
        peers._open_pidfd(os.getpid(), uid, accepted)


def test_a_refusal_by_the_kernel_is_explained(run_dir, monkeypatch):
    def refuse(self, address):
        raise PermissionError

    monkeypatch.setattr(socket.socket, "connect", refuse)
    with pytest.raises(ForbiddenError, match="inside an agent"):
        dial.dial(run_dir, 1)
