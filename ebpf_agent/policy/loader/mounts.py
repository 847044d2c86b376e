"""The mount table: which filesystem holds a path, and under which other names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from ebpf_agent.policy import globs
from ebpf_agent.policy.globs import Names, Parts


class Mount(NamedTuple):
    device: int  # the superblock's, which st_dev is not on btrfs or overlayfs
    root: Names
    point: Names


class Mounts:
    def __init__(self, mountinfo: bytes) -> None:
        self._visible = {mount.point: mount for mount in _parse(mountinfo)}  # the last is on top
        by_root = defaultdict(list)
        for mount in self._visible.values():
            by_root[mount.device, mount.root].append(mount)
        # Each name of a directory or file that has several, with all of them; by first component.
        self._shared: defaultdict[Names, list[tuple[Names, set[Names]]]] = defaultdict(list)
        for device, root in by_root:
            names = {
                name
                for depth in range(len(root) + 1)
                for mount in by_root.get((device, root[:depth]), ())
                if self._holder(name := mount.point + root[depth:]) is mount
            }
            for name in names if len(names) > 1 else ():
                self._shared[name[:1]].append((name, names))

    @classmethod
    def read(cls, process: str = "self") -> Self:
        return cls(Path(f"/proc/{process}/mountinfo").read_bytes())

    def device(self, path: Names) -> int | None:
        mount = self._holder(path)
        return mount.device if mount else None

    def aliases(self, parts: Parts) -> set[Parts]:
        """Return patterns for the other names that bind mounts give to a pattern's files."""
        first = globs.literal_prefix(parts)[0][:1]
        found: set[Parts] = set()
        for key in (first, ()) if first else list(self._shared):
            for name, names in self._shared.get(key, ()):
                rests = {parts}
                for component in name:
                    rests = {rest for left in rests for rest in globs.descend(left, component)}
                # A pattern that floats already matches below every other name.
                rests -= {parts} if globs.Glob(globs.Base.ROOT, parts).floating else set()
                found.update(other + rest for rest in rests for other in names if other != name)
        return found

    def _holder(self, path: Names) -> Mount | None:
        for depth in range(len(path), -1, -1):
            if mount := self._visible.get(path[:depth]):
                return mount
        return None


def _parse(mountinfo: bytes) -> Iterator[Mount]:
    for line in filter(None, mountinfo.split(b"\n")):
        _, _, device, root, point = line.split(b" ")[:5]
        major, minor = map(int, device.split(b":"))
        yield Mount(major << 20 | minor, _names(root), _names(point))


def _names(field: bytes) -> Names:
    return globs.split(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
