"""The system calls on pidfds. A Python built against old headers, as conda-forge's is, has none."""

import ctypes
import errno
import os

_SEND_SIGNAL, _OPEN, _GETFD = 424, 434, 438  # on every architecture
_syscall = ctypes.CDLL(None, use_errno=True).syscall


def open(pid: int) -> int:
    if ctypes.c_int(pid).value != pid:  # or the kernel would take its low bits for another pid
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return _call(_OPEN, pid, 0)


def send_signal(pidfd: int, signal: int) -> None:
    _call(_SEND_SIGNAL, pidfd, signal, 0, 0)


def duplicate(pidfd: int, descriptor: int) -> int:
    """A descriptor of ours for one of the process's."""
    return _call(_GETFD, pidfd, descriptor, 0)


def _call(*words: int) -> int:
    result: int = _syscall(*map(ctypes.c_long, words))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
