"""Notices when a policy should be loaded again."""

import asyncio
import select
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from pathlib import Path

from ebpf_agent.policy.model import FileNumbers

_INTERVAL = 0.5  # seconds


class Watch:
    """Watches the file, and what gives other files the names that rules are spelled for: the
    mounts, and the links by which a decider's secrets are rotated."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._loaded = self._stamp()
        self._files: FileNumbers = {}

    def loading(self) -> None:
        """Call it before each load, so that no change falls in between."""
        self._loaded, self._files = self._stamp(), file_numbers(self._files)

    def follow(self, files: FileNumbers) -> None:
        """Takes those of the policy that has come into force."""
        self._files = files

    def is_edited(self) -> bool:
        return self._stamp() != self._loaded

    async def changes(self) -> AsyncIterator[None]:
        """Yields once a change has settled, since half of a file may be a valid, looser policy."""
        with Path("/proc/self/mountinfo").open("rb") as mounts:
            poller = select.poll()
            poller.register(mounts, select.POLLPRI)
            seen, remounted = self._loaded, False
            while True:
                await asyncio.sleep(_INTERVAL)
                before, seen = seen, self._stamp()
                rotated = file_numbers(self._files) != self._files
                remounted |= bool(poller.poll(0))
                if seen == before and (seen != self._loaded or rotated or remounted):
                    remounted = False
                    yield

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = self.path.stat() if self.path else None
        except OSError:
            return ()
        return (status.st_ino, status.st_ctime_ns, status.st_size) if status else ()


def file_numbers(paths: Iterable[Path]) -> FileNumbers:
    numbers: FileNumbers = dict.fromkeys(paths)
    for path in numbers:
        with suppress(OSError):
            status = path.stat()
            numbers[path] = status.st_dev, status.st_ino
    return numbers
