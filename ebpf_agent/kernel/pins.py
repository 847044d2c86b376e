"""The directory in the BPF filesystem that keeps enforcement alive while no daemon runs."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ebpf_agent.errors import Error
from ebpf_agent.kernel import filesystems
from ebpf_agent.kernel.libbpf import Link, Map

DIRECTORY = Path("/sys/fs/bpf/ebpf-agent")


class Notes:
    """Small documents that last exactly as long as the maps that they describe. Each is a map."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(exist_ok=True)

    def write(self, name: str, value: msgspec.Struct) -> None:
        content = json.dumps(msgspec.to_builtins(value)).encode()  # json keeps undecodable paths
        draft = self._directory / "draft"
        draft.unlink(missing_ok=True)
        self._put(draft, content)
        draft.replace(self._directory / name)

    def read[Note: msgspec.Struct](self, pattern: str, kind: type[Note]) -> Iterator[Note]:
        for path in self._directory.glob(pattern):
            yield msgspec.convert(json.loads(self._get(path)), kind)

    def remove(self, name: str) -> None:
        (self._directory / name).unlink(missing_ok=True)

    def _put(self, path: Path, content: bytes) -> None:
        with Map.cell(len(content)) as note, note.memory() as memory:
            memory[:] = content
            note.pin(path)

    def _get(self, path: Path) -> bytes:
        with Map.pinned(path) as note, note.memory() as memory:
            return memory[:]


class Pins:
    def __init__(self) -> None:
        self.notes = Notes(DIRECTORY / "notes")

    def has_programs(self) -> bool:
        return any(DIRECTORY.glob("programs-*"))

    def map(self, name: str) -> Map | None:
        path = DIRECTORY / name
        return Map.pinned(path) if path.exists() else None

    def keep_map(self, name: str, new: Map) -> None:
        if not (DIRECTORY / name).exists():
            new.pin(DIRECTORY / name)

    def replace_links(self, links: Mapping[str, Link]) -> None:
        """Lets go of earlier programs only once all of these are pinned."""
        earlier = list(DIRECTORY.glob("programs-*"))
        directory = DIRECTORY / f"programs-{secrets.token_hex(4)}"
        directory.mkdir()
        for name, link in links.items():
            link.pin(directory / name)
        for old in earlier:
            _release(old)


@contextmanager
def claim() -> Iterator[Pins]:
    """Exclusive use of the pins, which is what makes a daemon the only one."""
    filesystems.ensure_mounted("bpf", DIRECTORY.parent, "mode=0700")
    DIRECTORY.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(DIRECTORY, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error("a daemon is already running on this host. Stop it first.") from None
        yield Pins()
    finally:
        os.close(lock)


def remove() -> bool:
    """Unpins everything. Returns whether there was anything."""
    if not DIRECTORY.exists():
        return False
    with claim():
        # Programs go first: they would refuse every agent once the policy's map was emptied.
        for programs in DIRECTORY.glob("programs-*"):
            _release(programs)
        shutil.rmtree(DIRECTORY)
    return True


def _release(programs: Path) -> None:
    """Closing a link's last descriptor detaches it at once; unpinning alone does so later."""
    for path in list(programs.iterdir()):
        with Link.pinned(path):
            path.unlink()
    programs.rmdir()
