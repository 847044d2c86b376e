"""Sends the log's violations to the gateway's audit service. The log itself is the queue."""

import asyncio
import json
import logging
from pathlib import Path

import grpc

from ebpf_agent.assembly import files, methods
from ebpf_agent.assembly.methods import FAULTS
from ebpf_agent.assembly.node import Node
from ebpf_agent.assembly.translation import to_audit_event
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.store import Filter, Store
from ebpf_agent.errors import Error
from ebpf_agent.proto import assembly_pb2 as pb

BATCH = 100  # events
PAUSE = 0.1  # seconds between batches; the gateway drops what overflows its own queue
_RETRY = 1  # seconds

_VIOLATIONS = Filter(verdicts=("flag", "deny", "kill"))
_NEVER_ACCEPTED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.OUT_OF_RANGE

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, node: Node, store: Store, recorder: Recorder, bookmark: Path) -> None:
        """Goes on from the bookmark. A gateway that is new to the node gets no history."""
        self._node, self._store, self._recorder, self._bookmark = node, store, recorder, bookmark
        newest = max((json.loads(line)["id"] for line in store.latest(Filter(), 1)), default=0)
        marked = files.load(bookmark)
        self._after: int = min(int(marked), newest) if marked.isdigit() else newest
        files.save(bookmark, b"%d" % self._after)

    async def run(self) -> None:
        failing = False
        while True:
            try:
                await self._report_batch()
                failing = False
            except (*FAULTS, Error) as fault:
                if not failing:
                    log.warning("violations wait in the log: %s", self._node.describe(fault))
                failing = True
            await asyncio.sleep(_RETRY if failing else PAUSE)

    async def _report_batch(self) -> None:
        # Listen before reading, so that an append during the read is not missed.
        appended = asyncio.create_task(self._recorder.next_append())
        try:
            await asyncio.sleep(0)
            page = await asyncio.to_thread(self._store.query, _VIOLATIONS, self._after, BATCH)
            sent = await self._send(page.lines)
            self._after = page.last
            if sent:
                files.save(self._bookmark, b"%d" % page.last)
            if page.done:
                await appended
        finally:
            appended.cancel()

    async def _send(self, lines: list[bytes]) -> bool:
        if not (events := [event for event in map(json.loads, lines) if event["agent"]]):
            return False
        session = await self._node.session()
        batch = pb.ReportEventsRequest(events=[to_audit_event(e, session.id) for e in events])
        try:
            await session.call(methods.REPORT, batch)
        except grpc.aio.AioRpcError as fault:
            if fault.code() not in _NEVER_ACCEPTED:
                raise
            first, last, cause = events[0]["id"], events[-1]["id"], self._node.describe(fault)
            log.error("events %d to %d go unreported: %s", first, last, cause)
        return True
