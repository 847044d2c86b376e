"""Stops single threads with ptrace, which neither they nor their parents can notice.

All calls must come from one thread of the daemon. If that dies, the kernel lets them all go.
"""

import asyncio
import ctypes
import os
from dataclasses import dataclass, field
from pathlib import Path

_DETACH, _SEIZE, _INTERRUPT = 17, 0x4206, 0x4207
_ANY_CHILD = 0x40000000  # __WALL

_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p


@dataclass
class _Spot:
    pid: int
    signal: int | None = None  # once it has stopped: the one that it was about to take, or 0
    leaving: bool = False
    left: asyncio.Event = field(default_factory=asyncio.Event)


class Parking:
    def __init__(self) -> None:
        self._spots: dict[int, _Spot] = {}

    def park(self, pid: int, thread: int) -> bool:
        """Returns whether it could. A thread has room for only one tracer."""
        if thread in self._spots:
            return True
        if not Path(f"/proc/{pid}/task/{thread}").exists() or _ptrace(_SEIZE, thread, 0, 0):
            return False
        self._spots[thread] = _Spot(pid)
        _ptrace(_INTERRUPT, thread, 0, 0)
        return True

    def release(self, thread: int) -> asyncio.Event | None:
        """If it has yet to stop, and so can't go at once, returns what to wait for."""
        if spot := self._spots.get(thread):
            spot.leaving = True
            self._tend(thread, spot)
        return spot.left if spot and not spot.left.is_set() else None

    def release_process(self, pid: int) -> None:
        for thread in [thread for thread, spot in self._spots.items() if spot.pid == pid]:
            self.release(thread)

    def tend(self) -> None:
        """For SIGCHLD. Until we have seen a parked thread die, its parent can't."""
        for thread, spot in list(self._spots.items()):
            self._tend(thread, spot)

    def _tend(self, thread: int, spot: _Spot) -> None:
        try:
            changed, status = os.waitpid(thread, os.WNOHANG | _ANY_CHILD)
        except ChildProcessError:
            if thread != spot.pid:  # by an exec, it may have taken its leader's number
                self._spots.setdefault(spot.pid, _Spot(spot.pid, leaving=True))
                self.release(spot.pid)
            return self._vacate(thread)
        if changed and not os.WIFSTOPPED(status):
            return self._vacate(thread)
        if changed:
            spot.signal = 0 if status >> 16 else os.WSTOPSIG(status)
        if (
            spot.leaving
            and spot.signal is not None
            and not _ptrace(_DETACH, thread, 0, spot.signal)
        ):
            self._vacate(thread)
        return None

    def _vacate(self, thread: int) -> None:
        self._spots.pop(thread).left.set()
