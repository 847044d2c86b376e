"""System calls that Python has no function for."""

import ctypes
import os

_syscall = ctypes.CDLL(None, use_errno=True).syscall


def call(number: int, *arguments: int) -> int:
    result: int = _syscall(*map(ctypes.c_long, (number, *arguments)))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
