"""Which matches a process meets. One automaton serves all their keys, here and in the kernel."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ebpf_agent.abi import Key
from ebpf_agent.policy import globs
from ebpf_agent.policy.automaton import Pattern, Trie
from ebpf_agent.policy.cells import Cells
from ebpf_agent.policy.identity_schema import Match

_SLICE_DEPTH = 5

Facts = Mapping[Key, Iterable[str]]


class Matcher:
    def __init__(self, matches: Sequence[Match]) -> None:
        self._needs = list(map(needs, matches))
        self._cells, trie = Cells(), Trie()
        for index, match in enumerate(matches):
            add_patterns(trie, index, match)
        self._start = self._cells.add_automaton(trie, pending=False)

    def matching(self, facts: Facts) -> list[int]:
        """The indices of the matches whose every key one of the facts meets."""
        met: dict[int, int] = {}
        for key, values in facts.items():
            for value in values:
                for index in self._cells.walk(self._start, _subject(key, value))[1]:
                    met[index] = met.get(index, 0) | 1 << key
        return sorted(index for index, keys in met.items() if keys == self._needs[index])


def needs(match: Match) -> int:
    return sum(1 << key for key in Key if getattr(match, key.name.lower()))


def add_patterns(trie: Trie, index: int, match: Match) -> None:
    for key, pattern in _patterns(match):
        trie.add([bytes([key]), *pattern], index, index)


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
    if key in (Key.PROGRAM, Key.UNIT, Key.CGROUP):
        return bytes([key]) + globs.subject(globs.split(os.fsencode(value)))
    return bytes([key]) + os.fsencode(value) + b"\0"
