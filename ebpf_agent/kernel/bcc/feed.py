"""Stands in for the kernel's ring of events: it judges the traces as they are read."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ctypes import c_uint32
from functools import cache, partial
from pathlib import Path

from ebpf_agent import abi
from ebpf_agent.abi import Op
from ebpf_agent.kernel.bcc import names, traces
from ebpf_agent.kernel.bcc.judge import Actor, Judge, Program
from ebpf_agent.kernel.bcc.probes import Probes
from ebpf_agent.kernel.bcc.traces import Endpoint, TraceKind, Trait, Unseen
from ebpf_agent.kernel.resolution import packed
from ebpf_agent.kernel.sensor import GapListener, Sensor

_MAX_CALLERS = 4096  # a failed exec leaves one behind
_LOST = "Operations went unjudged, because the bcc sensor's buffers were full."


class Feed:
    def __init__(self, sensor: Sensor, probes: Probes, roots: Mapping[int, int], fd: int) -> None:
        """`roots` has the root directory of each root instance. `fd` is an eventfd."""
        self._sensor, self._probes, self._roots, self.fd = sensor, probes, roots, fd
        self.judge: Judge | None = None  # traces wait for the first
        self.on_gap: GapListener | None = None
        self._gaps: list[tuple[str, int, int]] = []
        self._losses = 0
        self._callers: dict[int, Program] = {}
        self._servers: dict[int, set[str]] = defaultdict(set)
        self._unseen: dict[int, set[Unseen]] = defaultdict(set)

    @property
    def start(self) -> int:
        return self._probes.taken

    @property
    def end(self) -> int:
        return self._probes.written if self.judge else self.start

    def read(self, most: int) -> tuple[list[bytes], int]:
        with suppress(BlockingIOError):
            os.eventfd_read(self.fd)
        if not (judge := self.judge):
            return [], self.start
        suspended = max(0, time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns())
        self._workspace = cache(self._sensor.workspace)
        taken = self._probes.take(most)
        records = [record for each in taken for record in self._judge(judge, each, suspended)]
        self.report_gaps()
        return records, self.start

    def consume(self, position: int) -> None:
        """Reading has done so, since no other daemon could take up these buffers."""

    def forget(self, instance: int) -> None:
        self._servers.pop(instance, None)
        self._unseen.pop(instance, None)

    def gap(self, reason: str, count: int = 1, instance: int = 0) -> None:
        self._gaps.append((reason, count, instance))

    def report_gaps(self) -> None:
        if lost := self._probes.losses.count(0) - self._losses:
            self._losses += lost
            self._sensor.counters.events_lost += lost
            self._sensor.counters.losses_recorded += lost  # in our words: here verdicts are lost
            self.gap(_LOST, lost)
        while self.on_gap and self._gaps:
            reason, count, instance = self._gaps.pop(0)
            self.on_gap(reason, count=count, instance=instance)

    def _judge(self, judge: Judge, record: bytes, suspended: int) -> Iterator[bytes]:
        trace, pieces = traces.parse(record)
        event, number = trace.event, trace.event.instance
        event.time += suspended
        slot = self._sensor.agent(number)
        if slot.instance != number:
            return
        program = Program(traces.path_of(pieces.program), not trace.traits & Trait.USERS_PROGRAM)
        if trace.kind == TraceKind.CALLER:
            self._callers[event.pid] = program
            if len(self._callers) > _MAX_CALLERS:
                del self._callers[next(iter(self._callers))]
            return
        if trace.kind in (TraceKind.EXEC, TraceKind.SCRIPT):
            program = self._callers.pop(event.pid, Program("", trusted=False))
        root, resolves = self._sensor.agent(slot.lineage[0]), partial(self._is_resolver, slot.view)
        servers = self._servers[number]
        cwd = partial(_cwd, event.pid)
        actor = Actor(slot, root, program, cwd, self._workspace, resolves, servers.__contains__)
        resolve = partial(names.resolve, self._roots.get(root.instance, -1))
        for operation in traces.operations(trace, pieces, resolve):
            if isinstance(operation, Unseen):
                if operation not in self._unseen[number]:
                    self._unseen[number].add(operation)
                    self.gap(f"This agent {operation.what}.", instance=number)
                continue
            if operation.op == Op.UNIX_LISTEN:
                for each in filter(None, slot.lineage):
                    self._servers[each].add(str(operation.target))
            yield from judge.records(event, actor, operation)

    def _is_resolver(self, view: int, peer: Endpoint) -> bool:
        known = self._sensor.maps["resolvers"].get(c_uint32(view), abi.Resolvers)
        return packed(peer.address) in map(bytes, known.addresses[: known.count] if known else [])


def _cwd(pid: int) -> str:
    try:
        return str(Path(f"/proc/{pid}/cwd").readlink())
    except OSError:
        return ""
