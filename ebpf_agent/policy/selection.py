"""Which criteria a process meets. One automaton serves all their keys, here and in the kernel."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ebpf_agent.abi import KEY_BITS, Key, Role
from ebpf_agent.policy import globs
from ebpf_agent.policy.automaton import Pattern, Trie
from ebpf_agent.policy.cells import Cells
from ebpf_agent.policy.identity_schema import Match, Selector

_SLICE_DEPTH = 5

LAUNCHERS = Match.model_validate(
    {"program": ["/lib/systemd/systemd", "/lib/systemd/systemd-executor"]}
)
CONTAINERS = Match.model_validate(
    {
        "cgroup": [
            "/docker/*",
            "**/kubepods*/**/*pod*/*",
            "**/libpod_parent/libpod-*",
            *(f"**/{engine}-*.scope" for engine in ("cri-containerd", "crio", "docker", "libpod")),
        ]
    }
)

SPARING = Role.LAUNCHER, Role.CONTAINER

Facts = Mapping[Key, Iterable[str]]


class Assignment(NamedTuple):
    """What a selector makes of a process."""

    id: str
    profile: str
    team: str | None = None
    vouched: bool = True  # if not, it is a known program that `ungoverned` governs

    @property
    def print(self) -> int:
        return zlib.crc32(repr(tuple(self)).encode()) or 1


class Criterion(NamedTuple):
    role: Role
    patterns: Sequence[tuple[Key, Pattern]]
    assignment: Assignment | None = None

    @property
    def needs(self) -> int:
        return sum({1 << key for key, _ in self.patterns})


def criterion(role: Role, match: Match, assignment: Assignment | None = None) -> Criterion:
    return Criterion(role, tuple(_patterns(match)), assignment)


def selecting(selector: Selector) -> Criterion:
    return criterion(Role.SELECT, selector.match, assignment_of(selector))


def assignment_of(selector: Selector) -> Assignment:
    return Assignment(selector.id, selector.profile, selector.team)


def wide(directories: Iterable[globs.Glob]) -> Criterion:
    return Criterion(Role.WIDE, [(Key.DIRECTORY, globs.path_pattern(d.parts)) for d in directories])


def add_patterns(trie: Trie, criteria: Sequence[Criterion]) -> None:
    for index, each in enumerate(criteria):
        for key, pattern in each.patterns:
            trie.add([bytes([key]), *pattern], index << KEY_BITS | key, index)


class Matcher:
    def __init__(self, criteria: Sequence[Criterion]) -> None:
        self.criteria, self._cells, trie = criteria, Cells(), Trie()
        add_patterns(trie, criteria)
        self._start = self._cells.add_automaton(trie, pending=False)

    def matching(self, facts: Facts) -> list[Criterion]:
        """Those whose every key one of the facts meets, in their order."""
        met: dict[int, int] = defaultdict(int)
        for key, values in facts.items():
            for value in values:
                for item in self._cells.walk(self._start, _subject(key, value))[1]:
                    met[item >> KEY_BITS] |= 1 << key
        found = ((self.criteria[index], keys) for index, keys in sorted(met.items()))
        return [each for each, keys in found if keys == each.needs]


def assignments(met: Sequence[Criterion], *, on_host: bool) -> list[Assignment]:
    """What the selectors make of a process that is no agent, as bpf/selectors.h would."""
    spared = on_host and any(each.role in SPARING for each in met)
    chosen = (each for each in met if not spared or each.needs & 1 << Key.PROGRAM)
    return [each.assignment for each in chosen if each.role is Role.SELECT and each.assignment]


def _patterns(match: Match) -> Iterator[tuple[Key, Pattern]]:
    yield from ((Key.PROGRAM, globs.path_pattern(glob.parts)) for glob in match.program)
    yield from ((Key.USER, [uid.to_bytes(4)]) for uid in match.user)
    yield from ((Key.CGROUP, globs.path_pattern(glob.parts)) for glob in match.cgroup)
    # Only slices lie above a system unit. Below a unit, its owner chooses the names.
    for unit in match.unit:
        for depth in range(_SLICE_DEPTH):
            yield Key.UNIT, globs.path_pattern(globs.parse(f"{'/*.slice' * depth}/{unit}/**").parts)
    yield from ((Key.DID, [did.encode(), b"\0"]) for did in match.did)
    yield from ((Key.NAME, globs.text_pattern(name)) for name in match.name)
    yield from ((Key.TEAM, globs.text_pattern(team)) for team in match.team)


def _subject(key: Key, value: str) -> bytes:
    if key is Key.USER:
        return bytes([key]) + int(value).to_bytes(4)
    if key in (Key.PROGRAM, Key.UNIT, Key.CGROUP, Key.DIRECTORY):
        return bytes([key]) + globs.subject(globs.split(os.fsencode(value)))
    return bytes([key]) + os.fsencode(value) + b"\0"
