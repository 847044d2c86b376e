"""What the other sensors keep in the kernel, and this one in the daemon and under /run."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from ctypes import Structure
from pathlib import Path

import msgspec
import psutil

from ebpf_agent import paths
from ebpf_agent.agents import processes
from ebpf_agent.kernel.libbpf import Data, Map
from ebpf_agent.kernel.pins import Notes

DIRECTORY = paths.RUN_DIR / "bcc"


class Process(msgspec.Struct):
    pid: int
    started: int  # tells it from an heir to its pid
    instance: int


class Snapshot(msgspec.Struct):
    """For the next daemon, since the programs go with this one."""

    format: int
    counters: bytes
    slots: list[bytes]
    workspaces: list[tuple[int, str]]
    processes: list[Process]


class FileNotes(Notes):
    def _put(self, path: Path, content: bytes) -> None:
        path.write_bytes(content)

    def _get(self, path: Path) -> bytes:
        return path.read_bytes()


class MemoryMap(Map):
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}

    def get[Struct: Structure](self, key: Data, kind: type[Struct]) -> Struct | None:
        value = self._values.get(bytes(key))
        return kind.from_buffer_copy(value) if value else None

    def set(self, key: Data, value: Data) -> None:
        self._values[bytes(key)] = bytes(value)

    def discard(self, key: Data) -> None:
        self._values.pop(bytes(key), None)

    def keys[Struct: Structure](self, kind: type[Struct]) -> Iterator[Struct]:
        return map(kind.from_buffer_copy, list(self._values))


class EmptyRing:
    start = end = 0

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def read(self, most: int) -> tuple[list[bytes], int]:
        return [], 0

    def consume(self, position: int) -> None:
        pass


def open_notes() -> Notes:
    with suppress(FileExistsError):
        paths.RUN_DIR.mkdir(parents=True)
        paths.RUN_DIR.chmod(0o755)  # whatever the umask
    DIRECTORY.mkdir(mode=0o700, exist_ok=True)
    return FileNotes(DIRECTORY)


def started(pid: int) -> int | None:
    fields = _status(pid)
    return int(fields[19]) if fields else None


def parents() -> dict[int, int]:
    return {pid: int(fields[1]) for pid in psutil.pids() if (fields := _status(pid))}


def _status(pid: int) -> list[bytes] | None:
    """Of a live process, from its state on."""
    fields = processes.status(pid)
    return None if fields[:1] in ([], [b"Z"]) else fields


def has_agents() -> bool:
    """Whether processes that an earlier daemon followed with this sensor still run."""
    snapshots = FileNotes(DIRECTORY).read("snapshot", Snapshot) if DIRECTORY.exists() else ()
    return any(started(one.pid) == one.started for each in snapshots for one in each.processes)


def remove() -> bool:
    """Returns whether there was anything."""
    if existed := DIRECTORY.exists():
        shutil.rmtree(DIRECTORY)
    return existed
