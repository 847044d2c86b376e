"""What a process is, in the terms that selectors use."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from ebpf_agent.abi import Key, Role
from ebpf_agent.agents import cgroups
from ebpf_agent.agents.places import Place
from ebpf_agent.agents.processes import link
from ebpf_agent.policy.identity_schema import Match
from ebpf_agent.policy.selection import Facts, Matcher, criterion

_UNIT = re.compile(r"(?:/[^/]+\.slice)*/([^/]+\.(?:service|scope))(?=/|$)")
_FORKED_ONLY = 0x40  # PF_FORKNOEXEC
_COMM = 15  # bytes of its program's name that a process is called by


class Workload(NamedTuple):
    program: str
    uid: int
    cgroup: str
    script: str = ""  # what the program interprets, if that was started by its `#!` line

    @classmethod
    def of(cls, pid: int) -> Self:
        """Raises ProcessLookupError if it has gone, or is one of the kernel's threads."""
        directory = Path(f"/proc/{pid}")
        try:
            program = link(directory / "exe").removesuffix(" (deleted)")
            uid = int((directory / "status").read_bytes().partition(b"\nUid:")[2].split()[0])
            return cls(program, uid, cgroups.path_of(directory), _script(directory))
        except FileNotFoundError, PermissionError:
            raise ProcessLookupError from None

    @property
    def unit(self) -> str | None:
        return found[1] if (found := _UNIT.match(self.cgroup)) else None

    @property
    def name(self) -> str | None:
        """Its container, or else its unit, or else its cgroup."""
        if place := Place.of(self.cgroup):
            return f"container {place.container_id[:12]}"
        return self.unit or (self.cgroup if self.cgroup.strip("/") else None)

    @property
    def facts(self) -> Facts:
        return {
            Key.PROGRAM: filter(None, (self.program, self.script)),
            Key.USER: [str(self.uid)],
            Key.UNIT: [self.cgroup],
            Key.CGROUP: [self.cgroup],
        }


def matches(match: Match, workload: Workload) -> bool:
    return bool(_matcher(match).matching(workload.facts))


@lru_cache(maxsize=1024)
def _matcher(match: Match) -> Matcher:
    return Matcher([criterion(Role.IGNORE, match)])


def is_runtime(pid: int) -> bool:
    """Whether a process in a container's cgroup is still setting that container up."""
    directory = Path(f"/proc/{pid}")
    try:
        if (directory / "root").samefile("/proc/1/root"):
            return True
        # It has changed its root, but is only a fork of a program from outside.
        _, parent, _, _, _, _, flags, *_ = (
            (directory / "stat").read_bytes().rpartition(b")")[2].split()
        )
        above = Place.of(cgroups.path_of(Path(f"/proc/{int(parent)}")))
        if not int(flags) & _FORKED_ONLY or above == Place.of(cgroups.path_of(directory)):
            return False
        program = directory / "exe"
        inside = Path(f"{directory}/root{link(program)}")
        return not (inside.exists() and inside.samefile(program))
    except FileNotFoundError:
        raise ProcessLookupError from None


def _script(directory: Path) -> str:
    """A script gives its name to the process, and follows the interpreter and its options."""
    name = (directory / "comm").read_bytes().removesuffix(b"\n")
    for argument in (directory / "cmdline").read_bytes().split(b"\0")[1:3]:
        if argument and argument.rpartition(b"/")[2][:_COMM] == name:
            return os.path.realpath(Path("/", link(directory / "cwd"), os.fsdecode(argument)))
    return ""
