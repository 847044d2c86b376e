"""Sends the log elsewhere. An export reads the store at its own pace, and has no queue."""

import asyncio
import json
import logging
import os
import select
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.store import Filter, Store
from ebpf_agent.errors import Error
from ebpf_agent.text import ascii_json

_PAGE = 1000
_PAUSE = 0.2  # seconds in which a page may fill
_FIRST_RETRY, _LAST_RETRY = 0.5, 30

log = logging.getLogger(__name__)


class Sink(Protocol):
    name: str
    rejected: int  # records that the far end will never take

    async def send(self, lines: Sequence[bytes]) -> int:
        """Returns how many of the first are done with. Raises `Error` if none is."""

    async def close(self) -> None: ...


class Export:
    def __init__(self, sink: Sink, store: Store, recorder: Recorder) -> None:
        self.sink, self._store, self._recorder = sink, store, recorder
        self._name = f"export {sink.name}"
        self._sent = store.position(self._name)
        self._sending: asyncio.Task[None] | None = None
        self.failures = 0

    @property
    def backlog(self) -> int:
        return self._store.size - self._sent

    async def run(self) -> None:
        delay = 0.0
        while True:
            if self.backlog <= 0:
                await self._recorder.next_append()
                await asyncio.sleep(_PAUSE)
            self._sending = asyncio.create_task(self._send_page())
            try:
                await asyncio.shield(self._sending)  # or a clean stop would send a page twice
            except Error as error:
                self.failures += 1
                if not delay:
                    log.error("the %s export will go on from here later: %s", self.sink.name, error)
                delay = min(max(2 * delay, _FIRST_RETRY), _LAST_RETRY)
                await asyncio.sleep(delay)
            else:
                if delay:
                    log.info("the %s export works again", self.sink.name)
                delay = 0

    async def _send_page(self) -> None:
        size = self._store.size
        page = await asyncio.to_thread(self._store.query, Filter(), self._sent, _PAGE)
        if page.lines and (done := await self.sink.send(page.lines)) < len(page.lines):
            self._sent = json.loads(page.lines[done - 1])["id"]
        else:
            self._sent = max(page.last, size) if page.done else page.last
        with suppress(Error):  # on a full disk; at worst a restart sends some again
            self._store.append([], (self._name, self._sent))

    async def close(self, patience: float) -> None:
        """Sends what it can in that many seconds. The next daemon sends the rest."""
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(patience):
                if self._sending:
                    with suppress(Error):
                        await self._sending
                while self.backlog > 0:
                    await self._send_page()
        await self.sink.close()


class Stream:
    """JSON lines on a file descriptor."""

    name, rejected = "stdout", 0

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._torn = False

    async def send(self, lines: Sequence[bytes]) -> int:
        # A reader may never read, and Python would wait at exit for a pool's thread.
        written: Future[None] = Future()
        written.set_running_or_notify_cancel()
        threading.Thread(target=self._write, args=(lines, written), daemon=True).start()
        await asyncio.wrap_future(written)
        return len(lines)

    def _write(self, lines: Sequence[bytes], written: Future[None]) -> None:
        try:
            for piece in _pieces(b"\n" * self._torn + ascii_json(b"\n".join(lines)) + b"\n"):
                while piece:
                    select.select([], [self._descriptor], [])  # it may be non-blocking
                    done = os.write(self._descriptor, piece)
                    self._torn, piece = piece[done - 1 : done] != b"\n", piece[done:]
        except OSError as error:
            written.set_exception(Error(f"can't write: {error.strerror}"))
        else:
            written.set_result(None)

    async def close(self) -> None:
        pass


def _pieces(text: bytes) -> Iterator[bytes]:
    """Whole lines, as many as a pipe takes at once: neither SIGKILL nor stderr can split those."""
    start = 0
    while start < len(text):
        end = text.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or text.index(b"\n", start) + 1
        yield text[start:end]
        start = end
