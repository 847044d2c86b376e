"""Reads the audit log for one client, at that client's pace and with no queue."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from ebpf_agent.api.backend import Backend
from ebpf_agent.audit.store import Filter

PAGE = 2000  # events; the store also keeps a page well within a stock client's 4 MiB


async def batches(
    backend: Backend, wanted: Filter, after: int, follow: bool
) -> AsyncIterator[Sequence[bytes]]:
    backend.flush()
    while True:
        left = None if wanted.until is None else (wanted.until - time.time_ns()) / 1e9
        if follow and left is not None and left <= 0:
            follow = False
            backend.flush()
        # Listen before reading, so that an append during the read is not missed.
        stored = asyncio.create_task(backend.stored())
        try:
            await asyncio.sleep(0)
            page = await asyncio.to_thread(backend.store.query, wanted, after, PAGE)
            after = page.last
            if page.lines:
                yield page.lines
            if page.done:
                if not follow:
                    return
                await asyncio.wait([stored], timeout=left)
        finally:
            stored.cancel()
