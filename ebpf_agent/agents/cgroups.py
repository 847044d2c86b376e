"""The cgroup freezer, which no signal undoes and which a process can't notice.

A process is frozen in a child of its own cgroup. So it stays within its service and its limits,
and where it came from needs no record.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from ebpf_agent.errors import Error

FREEZER = "ebpf-agent-frozen"


def freeze(pid: int) -> bool:
    """Returns whether the process was already at a standstill."""
    group = _group_of(pid)
    arrived = group.name == FREEZER
    freezer = group if arrived else group / FREEZER
    freezer.mkdir(mode=0o755, exist_ok=True)
    (freezer / "cgroup.freeze").write_text("1")
    if not arrived:
        _move(pid, freezer)
    return arrived and "frozen 1" in (freezer / "cgroup.events").read_text()


def thaw(pid: int) -> None:
    if (group := _group_of(pid)).name == FREEZER:
        _move(pid, group.parent)


def thaw_all() -> None:
    for freezer in _freezers():
        for pid in (freezer / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                _move(int(pid), freezer.parent)
    tidy()


def tidy() -> None:
    for freezer in _freezers():
        with suppress(OSError):  # it is still in use
            freezer.rmdir()


def _move(pid: int, group: Path) -> None:
    (group / "cgroup.procs").write_text(str(pid))


def _group_of(pid: int) -> Path:
    if not (root := _root()):
        raise Error("freezing needs the cgroup2 filesystem; mount it and restart the daemon")
    # A main thread that has exited stays behind when the others move.
    with suppress(FileNotFoundError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z":
                    continue
                lines = b"\n" + (thread / "cgroup").read_bytes()
                path = Path(os.fsdecode(lines.partition(b"\n0::/")[2].removesuffix(b"\n")))
                if ".." in path.parts:
                    raise Error(f"process {pid} is outside the daemon's cgroup namespace")
                return root / path
    raise ProcessLookupError


def _freezers() -> list[Path]:
    root = _root()
    places = (Path(place) for place, _, _ in os.walk(root)) if root else ()
    return [place for place in places if place.name == FREEZER]


@cache
def _root() -> Path | None:
    mounts = psutil.disk_partitions(all=True)
    return next((Path(each.mountpoint) for each in mounts if each.fstype == "cgroup2"), None)
