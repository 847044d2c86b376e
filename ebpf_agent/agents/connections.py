"""Reaches into a process for its network sockets, and ends their connections."""

import ctypes
import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ebpf_agent import pidfds
from ebpf_agent.agents import processes

_SO_COOKIE = 57
_UNSPECIFIED = bytes(16)  # a struct sockaddr of AF_UNSPEC, which Python can't spell

_libc = ctypes.CDLL(None)


def open_sockets(pid: int) -> Iterator[socket.socket]:
    """Duplicates of a process's IPv4 and IPv6 sockets, each closed after it is yielded.

    They share their blocking mode with the owner, so never set that, nor a timeout.
    """
    with suppress(ProcessLookupError, FileNotFoundError), processes.held(pid) as pidfd:
        for entry in list(Path(f"/proc/{pid}/fd").iterdir()):
            if sock := _duplicate(pidfd, entry):
                with sock:
                    if sock.family in (socket.AF_INET, socket.AF_INET6):
                        yield sock


def hang_up(sock: socket.socket) -> None:
    """Ends the connection for its owner: blocked calls wake, and unsent data is dropped."""
    # Disconnect first, as shutdown alone would still deliver what is queued.
    _libc.connect(sock.fileno(), _UNSPECIFIED, len(_UNSPECIFIED))
    with suppress(OSError):  # it takes effect even where it says "not connected"
        sock.shutdown(socket.SHUT_RDWR)


def push(sock: socket.socket) -> None:
    """Has TCP send what is queued now, which is what switching Nagle's algorithm off does."""
    option = socket.IPPROTO_TCP, socket.TCP_NODELAY
    with suppress(OSError):  # it is not TCP
        before = sock.getsockopt(*option)
        sock.setsockopt(*option, 1)
        sock.setsockopt(*option, before)


def cookie(sock: socket.socket) -> int:
    """The number by which the BPF programs know it."""
    return int.from_bytes(sock.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8), sys.byteorder)


def _duplicate(pidfd: int, entry: Path) -> socket.socket | None:
    """None if the descriptor is not a socket, or has been closed since it was listed."""
    try:
        if not processes.link(entry).startswith("socket:"):
            return None
        descriptor = pidfds.duplicate(pidfd, int(entry.name))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EBADF):
            return None
        raise
    try:
        kind = ctypes.c_int()
        size = ctypes.c_uint(ctypes.sizeof(kind))
        if _libc.getsockopt(
            descriptor, socket.SOL_SOCKET, socket.SO_TYPE, ctypes.byref(kind), ctypes.byref(size)
        ):
            raise OSError  # the number has been reused for a file
        # Told that it is non-blocking, Python leaves the mode alone whatever its default timeout.
        return socket.socket(type=kind.value | socket.SOCK_NONBLOCK, fileno=descriptor)
    except OSError:
        os.close(descriptor)
        return None
