"""Notices when a policy should be loaded again."""

import asyncio
import select
from collections.abc import AsyncIterator
from pathlib import Path

_INTERVAL = 0.5  # seconds


class Watch:
    """Watches the file, and the mounts, which give files the names that rules are spelled for."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.loading()

    def loading(self) -> None:
        """Call it before each load, so that no change falls in between."""
        self._loaded = self._stamp()

    async def changes(self) -> AsyncIterator[None]:
        """Yields once a change has settled, since half of a file may be a valid, looser policy."""
        with Path("/proc/self/mountinfo").open("rb") as mounts:
            poller = select.poll()
            poller.register(mounts, select.POLLPRI)
            seen, remounted = self._loaded, False
            while True:
                await asyncio.sleep(_INTERVAL)
                before, seen = seen, self._stamp()
                remounted |= bool(poller.poll(0))
                if seen == before and (seen != self._loaded or remounted):
                    remounted = False
                    yield

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = self.path.stat() if self.path else None
        except OSError:
            return ()
        return (status.st_ino, status.st_ctime_ns, status.st_size) if status else ()
