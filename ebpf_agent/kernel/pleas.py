"""The daemon's side of bpf/holds.h: questions come from the kernel, and answers go back."""

import asyncio
import ctypes
import time
from collections.abc import Callable
from ctypes import c_uint64

from ebpf_agent import abi
from ebpf_agent.kernel.sensor import Sensor

_BATCH_BYTES = 1 << 18
_SIZE = ctypes.sizeof(abi.Plea)
_FETCH_SECONDS = 60  # in which a thread must come for its reply


class Pleas:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._ring = sensor.own_ring("pleas")
        self._replies, self._permits = sensor.own_map("replies"), sensor.own_map("permits")
        self.listeners: dict[int, Callable[[abi.Plea, bytes], None]] = {}  # by kind

    async def run(self) -> None:
        """Unless this runs, the kernel refuses what it would ask, and nothing waits for us."""
        for slot in map(self._sensor.agent, self._sensor.instances()):
            slot.heard = slot.pleaded  # the last daemon's ring went with it
        loop = asyncio.get_running_loop()
        loop.add_reader(self._ring.fd, self._hear)
        self._sensor.counters.answerer = self._sensor.daemon
        try:
            await asyncio.Event().wait()
        finally:
            self._sensor.counters.answerer = 0
            loop.remove_reader(self._ring.fd)

    def _hear(self) -> None:
        """A listener gets each plea with the record of its operation."""
        records, position = self._ring.read(_BATCH_BYTES)
        self._ring.consume(position)
        for record in records:
            plea = abi.Plea.from_buffer_copy(record)
            if plea.root and (root := self._sensor.agent(plea.root)).instance == plea.root:
                root.heard += 1
            if listener := self.listeners.get(plea.kind):
                listener(plea, record[_SIZE:])

    def reply(self, ticket: int, allowed: bool) -> None:
        self._replies.set(c_uint64(ticket), abi.Reply(_after(_FETCH_SECONDS), allowed))

    def permit(self, question: int, seconds: float, *, once: bool = False) -> None:
        """Has the kernel say yes to an equal question by itself."""
        self._permits.set(c_uint64(question), abi.Reply(_after(seconds), True, once))


def _after(seconds: float) -> int:
    return min(time.clock_gettime_ns(time.CLOCK_BOOTTIME) + int(seconds * 1e9), 2**64 - 1)
