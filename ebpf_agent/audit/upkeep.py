"""What the log needs beside appends: checkpoints, retention, exports and metrics."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from ebpf_agent.api.backend import Status
from ebpf_agent.audit import retention
from ebpf_agent.audit.exports import Export, Sink, Stream
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.settings import Settings
from ebpf_agent.audit.store import Store
from ebpf_agent.errors import Error
lazy from ebpf_agent.audit.metrics import Metrics
lazy from ebpf_agent.audit.otlp import Collector

# In seconds:
_ROUND = 60  # between checkpoints, and between looks at the records' age
_SIZE_CHECK = 0.25  # between looks at the size, while records keep coming
_UNINDEXED = 3600  # the longest that a record waits for its segment
_TURN = 0.05  # of retention, before the ring is read again
_FAREWELL = 3  # for the exports, at a stop

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self, settings: Settings, store: Store, recorder: Recorder, status: Callable[[], Status]
    ) -> None:
        self._settings, self._store, self._recorder = settings, store, recorder
        self._exports = [Export(sink, store, recorder) for sink in _sinks(settings, recorder.node)]
        self._checkpointed = store.size
        self._boot_time = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        self._pruning = asyncio.Lock()
        self._metrics: Metrics | None = None
        if address := settings.metrics_address:
            self._metrics = Metrics(address, store, recorder, status, self._exports)
        if store.warning:
            log.error("%s", store.warning)
            recorder.note("gap", verdict="flag", reason=store.warning, count=0)

    async def run(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._make_rounds())
            if self._settings.max_size:
                group.create_task(self._watch_size())
            for export in self._exports:
                group.create_task(export.run())
            if self._metrics:
                group.create_task(self._metrics.run())

    def count_answer(self, decider: str, outcome: str, seconds: float) -> None:
        """`outcome` is allow, deny or error."""
        if self._metrics:
            self._metrics.count_answer(decider, outcome, seconds)

    async def close(self) -> None:
        """After the last append."""
        self._checkpoint()
        await asyncio.gather(*(export.close(_FAREWELL) for export in self._exports))

    async def _make_rounds(self) -> None:
        while True:
            self._recorder.record_gaps()
            # A clock that is stepped forward must not make the whole log look old.
            now = min(time.time_ns(), self._boot_time + time.clock_gettime_ns(time.CLOCK_BOOTTIME))
            max_age = self._settings.max_age
            with suppress(Error):  # the recorder tells of a log that can't be written
                self._store.index_before(now - min(_UNINDEXED, max_age or _UNINDEXED) * 1e9)
            if max_age:
                cutoff = max(0, now - int(max_age * 1e9))
                await self._prune(retention.by_age(self._store, cutoff), "They were too old.")
            self._checkpoint()
            await asyncio.sleep(_ROUND)

    async def _watch_size(self) -> None:
        store, limit = self._store, self._settings.max_size
        while True:
            size = store.size
            await self._prune(retention.by_size(store, limit), "The log was too large.")
            await asyncio.sleep(_SIZE_CHECK)
            if store.size == size:
                await self._recorder.next_append()

    async def _prune(self, steps: Iterator[int], reason: str) -> None:
        removed = 0
        async with self._pruning:
            turn_ends = time.monotonic() + _TURN
            try:
                for count in steps:
                    removed += count
                    if time.monotonic() > turn_ends:
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN
            except Error as error:
                log.error("retention will try again in a minute: %s", error)
                await asyncio.sleep(_ROUND)
            finally:
                if removed:
                    self._recorder.note("retention", reason=reason, more={"removed": removed})
                    if self._metrics:
                        self._metrics.removed += removed

    def _checkpoint(self) -> None:
        if self._store.size > self._checkpointed:
            with suppress(Error):
                self._recorder.note("checkpoint", more=self._store.checkpoint())
                if not self._recorder.failing:
                    self._checkpointed = self._store.size


def _sinks(settings: Settings, node: str) -> Iterator[Sink]:
    if settings.export_stdout:
        yield Stream(1)
    if settings.otlp_endpoint:
        yield Collector(settings.otlp_endpoint, settings.otlp_headers, node)
