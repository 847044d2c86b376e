"""The system calls on pidfds. A Python built against old headers, as conda-forge's is, has none."""

import ctypes
import errno
import os

from ebpf_agent import syscalls

_SEND_SIGNAL, _OPEN, _GETFD = 424, 434, 438  # on every architecture


def open(pid: int) -> int:
    if ctypes.c_int(pid).value != pid:  # or the kernel would take its low bits for another pid
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return syscalls.call(_OPEN, pid, 0)


def send_signal(pidfd: int, signal: int) -> None:
    syscalls.call(_SEND_SIGNAL, pidfd, signal, 0, 0)


def duplicate(pidfd: int, descriptor: int) -> int:
    """A descriptor of ours for one of the process's."""
    return syscalls.call(_GETFD, pidfd, descriptor, 0)
