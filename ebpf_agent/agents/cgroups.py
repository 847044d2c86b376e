"""The cgroup freezer, which no signal undoes and which a process can't notice.

A process is frozen in a child of its own cgroup. So it stays within its service and its limits,
and where it came from needs no record.
"""

import os
from contextlib import suppress
from pathlib import Path

from ebpf_agent.errors import Error
from ebpf_agent.kernel.filesystems import root_cgroup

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


def path_of(task: Path) -> str:
    """The cgroup of a task's directory in /proc, from the top of the unified hierarchy."""
    lines = b"\n" + (task / "cgroup").read_bytes()
    return os.fsdecode(lines.partition(b"\n0::")[2].removesuffix(b"\n"))


def _move(pid: int, group: Path) -> None:
    (group / "cgroup.procs").write_text(str(pid))


def _group_of(pid: int) -> Path:
    # A main thread that has exited stays behind when the others move.
    with suppress(FileNotFoundError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z":
                    continue
                path = Path(path_of(thread).lstrip("/"))
                if ".." in path.parts:
                    raise Error(f"process {pid} is outside the daemon's cgroup namespace")
                return root_cgroup() / path
    raise ProcessLookupError


def _freezers() -> list[Path]:
    places = (Path(place) for place, _, _ in os.walk(root_cgroup()))
    return [place for place in places if place.name == FREEZER]
