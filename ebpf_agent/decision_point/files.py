"""The server's files, and values that follow them."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from ebpf_agent.errors import InputError


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text.") from error


class Loaded[T]:
    """The last good value that was made from some files."""

    def __init__(self, load: Callable[[], T], paths: Iterable[Path | None] = ()) -> None:
        self._load = load
        self.paths = [path for path in paths if path]
        self._tried = self._seen = self._stamps()
        self.value = load()
        self.stale = False

    def changed(self) -> bool:
        """True once the files differ and are the same as at the last call.

        Half of a policy that is still being written could hold a permit without its forbids.
        """
        before, self._seen = self._seen, self._stamps()
        return self._tried != self._seen == before

    async def reload(self) -> None:
        """Raises `InputError`, and keeps the value, if the files are bad."""
        self._tried = self._stamps()
        try:
            value = await asyncio.to_thread(self._load)
        except InputError:
            self.stale = True
            raise
        if self._stamps() != self._tried:
            raise InputError("it changed while it was read")
        self.value, self.stale = value, False

    def _stamps(self) -> list[object]:
        return [_stamp(path) for path in self.paths]


def _stamp(path: Path) -> object:
    try:
        status = path.stat()  # follows links, which is how a ConfigMap changes
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
