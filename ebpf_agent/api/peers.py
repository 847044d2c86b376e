"""Asks the kernel who is at the other end of a Unix socket."""

import errno
import os
import socket
import struct
import time
from pathlib import Path

from ebpf_agent import pidfds
from ebpf_agent.agents import processes
from ebpf_agent.api.backend import Caller

SO_PEERPIDFD = 77  # since Linux 6.5
_UCRED = struct.Struct("iII")


def identify(connection: socket.socket) -> Caller:
    """Call straight after accepting, and close the pidfd later. Raises OSError for no answer."""
    accepted = time.clock_gettime(time.CLOCK_BOOTTIME)
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, uid, _ = _UCRED.unpack(credentials)
    if pid == 0:
        raise ProcessLookupError("the peer is outside the daemon's PID namespace")
    try:
        pidfd = connection.getsockopt(socket.SOL_SOCKET, SO_PEERPIDFD)
    except OSError as error:
        if error.errno != errno.ENOPROTOOPT:
            raise
        pidfd = _open_pidfd(pid, uid, accepted)
    caller = Caller(pid, uid, pidfd)
    if has_exited(caller):
        os.close(pidfd)
        raise ProcessLookupError("the peer has exited")
    return caller


def has_exited(caller: Caller) -> bool:
    return processes.has_exited(caller.pidfd)


def _open_pidfd(pid: int, uid: int, accepted: float) -> int:
    """Goes by number, so it must not be taken in by a process that has the number second hand."""
    pidfd = pidfds.open(pid)
    try:
        if not (fields := processes.status(pid)):
            raise ProcessLookupError("the peer has exited")
        started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
        uids = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nUid:")[2].split()
        if started > accepted or uid not in map(int, uids[:3]):
            raise ProcessLookupError("another process has the peer's pid")
    except OSError:
        os.close(pidfd)
        raise
    return pidfd
