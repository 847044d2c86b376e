"""The daemon's side of discovery's maps."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv6Address
from itertools import takewhile
from typing import NamedTuple, Self

from ebpf_agent.agents import processes
from ebpf_agent.agents.discovery import abi
from ebpf_agent.agents.discovery.abi import Sign
from ebpf_agent.agents.discovery.clues import Catalogue
from ebpf_agent.agents.workloads import Workload
from ebpf_agent.kernel.sensor import Sensor

TICK = 10**9 // os.sysconf("SC_CLK_TCK")  # nanoseconds; /proc tells no finer when a process began


class Sighting(NamedTuple):
    """A trail in Python's terms."""

    pid: int
    start: int = 0  # in ticks since boot
    time: int = 0  # in nanoseconds since boot
    uid: int = 0
    instance: int = 0
    owner: int = 0
    ancestors: tuple[int, ...] = ()
    bits: int = 0
    shells: int = 0
    shells_since_contact: int = 0
    peer: str = ""
    claim: str = ""
    program: str = ""
    script: str = ""
    cgroup: str = ""

    @classmethod
    def of(cls, trail: abi.Trail) -> Self:
        paths = trail.program, trail.script, trail.cgroup
        return cls(
            trail.pid,
            trail.start // TICK,
            trail.time,
            trail.uid,
            trail.instance,
            trail.owner,
            tuple(takewhile(bool, trail.ancestors)),
            trail.clues.bits,
            trail.shells,
            trail.shells_since_contact,
            _peer(trail),
            os.fsdecode(trail.claim),
            *(os.fsdecode(path.removesuffix(b"/")) for path in paths),
        )

    def shows(self, signs: Sign) -> bool:
        return bool(self.bits & signs.value)

    def real_script(self) -> str:
        return os.path.realpath(self.script) if self.script.startswith("/") else self.script

    def workload(self) -> Workload:
        cgroup = self.cgroup or "/"
        with suppress(ProcessLookupError), held(self.pid, self.start):
            cgroup = Workload.of(self.pid).cgroup  # in the daemon's cgroup namespace
        return Workload(self.program, self.uid, cgroup, self.real_script())


class Trails:
    def __init__(self, sensor: Sensor) -> None:
        self._map = sensor.own_map("trails")
        self._patterns = abi.Patterns.from_buffer(sensor.own_map("patterns").memory())
        self._ring = sensor.own_ring("sightings")
        self._half = 0
        self.fd = self._ring.fd

    @property
    def lost(self) -> int:
        return int(self._patterns.sightings_lost)

    def install(self, catalogue: Catalogue) -> None:
        self._half ^= abi.MAX_PATTERN_CELLS
        cells = catalogue.cells.array
        place = ctypes.addressof(self._patterns.cells) + self._half * cells.itemsize
        ctypes.memmove(place, cells.tobytes(), len(cells) * cells.itemsize)
        self._patterns.heritable.add(catalogue.heritable)
        self._patterns.starts[:] = [self._half + start for start in catalogue.starts]

    def drain(self) -> list[Sighting]:
        records, position = self._ring.read(self._ring.end - self._ring.start)
        self._ring.consume(position)
        return [Sighting.of(abi.Trail.from_buffer_copy(record)) for record in records]

    def get(self, pid: int) -> abi.Trail | None:
        return self._map.get(ctypes.c_uint32(pid), abi.Trail)

    def sighting(self, pid: int) -> Sighting | None:
        trail = self.get(pid)
        return Sighting.of(trail) if trail and trail.clues.bits & Sign.DESCRIBED else None

    def seed(self, trail: abi.Trail, *, opener: bool) -> None:
        """Gives the kernel what it missed of a process."""
        self._map.set(ctypes.c_uint32(trail.pid), trail)
        if opener:
            self._patterns.openers[trail.pid // 8] |= 1 << trail.pid % 8


def start_of(pid: int) -> int | None:
    """In ticks since boot; None once the process has exited."""
    if not (fields := processes.status(pid)):
        return None
    state, threads, start = fields[0], fields[17], fields[19]
    return None if state in (b"Z", b"X") and int(threads) <= 1 else int(start)


@contextmanager
def held(pid: int, start: int) -> Iterator[int]:
    """A pidfd of that very process, or ProcessLookupError."""
    with processes.held(pid) as pidfd:
        if start_of(pid) != start:
            raise ProcessLookupError
        yield pidfd


def _peer(trail: abi.Trail) -> str:
    if not trail.port:
        return ""
    address = IPv6Address(bytes(trail.address))
    return f"{os.fsdecode(trail.host) or address.ipv4_mapped or f'[{address}]'}:{trail.port}"
