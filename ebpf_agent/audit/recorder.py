"""Moves the ring's records into the log, in batches, and makes every loss a record of its own."""

import asyncio
import logging
import select
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from ebpf_agent import abi
from ebpf_agent.abi import RING_SIZE, WORTH_A_BATCH, Action, Op
from ebpf_agent.agents.instance import Instance
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.records import Decoder, Record, attribute
from ebpf_agent.audit.redact import redact, redact_args, redactions
from ebpf_agent.audit.store import Store
from ebpf_agent.errors import Error
from ebpf_agent.kernel.ring import Ring
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.waiting import readable

_BATCH_BYTES = 1 << 19
_MOST_IN_HAND = 48  # batches
_ACTED_ON = frozenset((Action.REVIEW, Action.KILL_AGENT))
_REPEATED = ("gap", "checkpoint")  # are tried again, and so are never lost
_PAUSE = 0.05  # seconds between batches while records keep coming
LINGER = 1  # seconds for which allowed operations may wait, unless there are enough for a batch
_WAITING_KINDS = frozenset((op, Action.ALLOW) for op in Op if op != Op.MARK)
_kind = itemgetter(abi.Event.op.offset, abi.Event.action.offset)
_target, _program = attrgetter("target"), attrgetter("program")

log = logging.getLogger(__name__)


class _Batch(NamedTuple):
    start: int
    records: list[bytes]
    end: int


class Recorder:
    def __init__(
        self,
        sensor: Sensor,
        store: Store,
        decoder: Decoder,
        node: str,
        act: Callable[[Record], None],
    ) -> None:
        """`act` gets each record that asks more of the daemon than to be stored."""
        self._sensor, self._store, self._decoder = sensor, store, decoder
        self.node, self._act = node, act
        self._appended = asyncio.Event()
        self.failing = False
        self._skipped = 0
        self.stored = 0
        self.lag = 0.0  # seconds for which the last batch waited in the ring
        self.watchers: list[Callable[[list[Event]], None]] = []  # hear of what is stored
        self.before_decoding: Callable[[], None] = lambda: None
        # The last daemon may have died between storing a batch and letting go of it.
        ring = sensor.ring
        ring.consume(min(max(ring.start, store.position(sensor.origin)), ring.end))
        self._in_hand: deque[_Batch] = deque()  # these have left the ring, to make room there
        counters = sensor.counters
        counters.events_unstored += counters.events_in_hand  # they went with the last daemon
        counters.events_in_hand = 0

    @property
    def lost(self) -> int:
        return int(self._sensor.counters.events_lost + self._sensor.counters.events_unstored)

    @property
    def waiting(self) -> int:
        """Bytes of records that are yet to be stored."""
        return self._sensor.ring.end - self._oldest

    @property
    def _oldest(self) -> int:
        return self._in_hand[0].start if self._in_hand else self._sensor.ring.start

    async def run(self) -> None:
        # A ring is readable for as long as records wait. This tells only when the kernel wakes us.
        with select.epoll() as bell:
            bell.register(self._sensor.ring.fd, select.EPOLLIN | select.EPOLLET)
            while True:
                await _rung(bell)
                while taken := await self._drain_when_due(bell):
                    await asyncio.sleep(0 if taken >= _BATCH_BYTES else _PAUSE)

    async def _drain_when_due(self, bell: select.epoll) -> int:
        """A batch costs as much as dozens of records, so a few allowed ones wait for others."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER):
                while self._may_wait():
                    await _rung(bell)
        return self._drain()

    def _may_wait(self) -> bool:
        ring = self._sensor.ring
        # Only a real ring keeps what has been read.
        if not (isinstance(ring, Ring) and 0 < self.waiting < WORTH_A_BATCH):
            return False
        written = ring.end
        records, end = ring.read(WORTH_A_BATCH)
        return end >= written and _WAITING_KINDS.issuperset(map(_kind, records))

    def flush(self) -> None:
        """Stores all that the kernel has reported so far."""
        end = self._sensor.ring.end
        while self._oldest < end:
            self._drain()
        self.record_gaps()

    async def next_append(self) -> None:
        await self._appended.wait()

    def note(self, op: str, instance: Instance | None = None, **fields: Any) -> None:
        """Records a step in the life of an instance or of the daemon."""
        event = Event(time=time.time_ns(), node=self.node, op=op, **fields)
        if instance:
            attribute(event, instance)
        self.append([event])

    def append(self, events: list[Event], position: int | None = None) -> bool:
        """Redacts the events in place and stores them. Returns whether that worked."""
        secrets = redactions({*map(_target, events), *map(_program, events)})
        for event in events:
            if secrets:
                event.target = secrets.get(event.target, event.target)
                event.program = secrets.get(event.program, event.program)
            if event.args:
                event.args = redact_args(event.args)
            if event.host:
                event.host = redact(event.host)
            if event.cwd:
                event.cwd = redact(event.cwd)
        try:
            self._store.append(events, (self._sensor.origin, position) if position else None)
        except Error as error:
            if not self.failing:
                log.error("%s Events are counted as lost until it can be written.", error)
            self.failing = True
            self._sensor.counters.events_unstored += sum(
                e.count for e in events if e.op not in _REPEATED
            )
            return False
        self.failing = False
        self.stored += len(events)
        for watcher in self.watchers:
            watcher(events)
        self._appended.set()
        self._appended.clear()
        return True

    def record_gaps(self) -> None:
        counters, lost = self._sensor.counters, self.lost
        if lost > counters.losses_recorded:
            reason = "Events were lost because the ring or the log was full. No verdict changed."
            if self.append([self._gap(lost - counters.losses_recorded, reason)]):
                counters.losses_recorded = lost

    def record_skipped_hooks(self) -> None:
        skipped = self._sensor.skipped_hooks()
        if skipped > self._skipped:
            reason = "The kernel skipped a hook that was already running on the same CPU."
            if self.append([self._gap(skipped - self._skipped, reason)]):
                self._skipped = skipped

    def _gap(self, count: int, reason: str) -> Event:
        return Event(
            time=time.time_ns(),
            node=self.node,
            op="gap",
            verdict="flag",
            reason=reason,
            count=count,
        )

    def _drain(self) -> int:
        """Stores one batch. Returns its size in bytes."""
        self._make_room()
        in_hand = bool(self._in_hand)
        start, raw, position = self._in_hand.popleft() if in_hand else self._read()
        if raw:
            self.before_decoding()
            boot_time = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
            events = []
            for record in self._decoder.decode(raw, boot_time):
                if record.on_wire or record.action in _ACTED_ON:
                    self._act(record)
                events.append(record.event)
            self.lag = max(0, time.time_ns() - events[0].time) / 1e9 if events else 0
            self.append(events, position)
        if in_hand:
            self._sensor.counters.events_in_hand -= len(raw)
        else:
            self._sensor.ring.consume(position)
        return position - start

    def _read(self) -> _Batch:
        ring = self._sensor.ring
        return _Batch(ring.start, *ring.read(_BATCH_BYTES))

    def _make_room(self) -> None:
        """A burst can outrun the log, but not a copy. Only the ring outlasts the daemon, so records
        stay there while it has room."""
        ring = self._sensor.ring
        while ring.end - ring.start > RING_SIZE // 2 and len(self._in_hand) < _MOST_IN_HAND:
            if not (batch := self._read()).records:  # the first is still being written
                break
            self._in_hand.append(batch)
            self._sensor.counters.events_in_hand += len(batch.records)
            ring.consume(batch.end)


async def _rung(bell: select.epoll) -> None:
    await readable(bell)
    bell.poll(0)
