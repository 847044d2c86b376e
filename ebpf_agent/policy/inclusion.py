"""Whether one pattern matches all that another does. A yes is certain, and a no may be wrong."""

from collections import defaultdict
from collections.abc import Iterator

from ebpf_agent.policy.automaton import Pattern, Wildcard

Atom = int | Wildcard
Atoms = tuple[Atom, ...]

_SLASH = ord("/")
_WITHIN_NAME = Wildcard.NAME, Wildcard.NAME_CHARACTER


def atoms(pattern: Pattern) -> Atoms:
    """Spell a path's or a text's pattern byte by byte, to the end of what it matches."""
    result: list[Atom] = []
    for token in pattern:
        if isinstance(token, bytes):
            result += token
        elif isinstance(token, Wildcard):
            result.append(token)
    return tuple(result) if result[-1:] == [0] else (*result, Wildcard.TEXT)


def includes(outer: Atoms, inner: Atoms) -> bool:
    ends = {0}  # how much of `inner` the atoms so far can have taken in
    for atom in outer:
        ends = set(_advance(atom, inner, ends))
        if not ends:
            return False
    return len(inner) in ends


def _advance(atom: Atom, inner: Atoms, starts: set[int]) -> Iterator[int]:
    if atom is Wildcard.TEXT:
        yield from range(min(starts), len(inner) + 1)
    elif atom is Wildcard.DIRECTORIES:
        yield from starts
        edges = _SLASH, Wildcard.DIRECTORIES
        yield from (at + 1 for at in range(min(starts), len(inner)) if inner[at] in edges)
    elif atom is Wildcard.NAME:
        reached = False
        for at in range(min(starts), len(inner) + 1):
            reached = at in starts or (reached and _is_within_name(inner[at - 1]))
            if reached:
                yield at
    else:
        yield from (at + 1 for at in starts if at < len(inner) and _takes(atom, inner[at]))


def _is_within_name(atom: Atom) -> bool:
    return atom in _WITHIN_NAME or (isinstance(atom, int) and atom != _SLASH)


def _takes(atom: Atom, other: Atom) -> bool:
    if atom == other or isinstance(atom, int):
        return atom == other
    is_character = isinstance(other, int) and 0 < other < 0x80
    return is_character and (atom is Wildcard.CHARACTER or other != _SLASH)


class Index[T]:
    """Finds the patterns that include another, without trying those whose ends differ."""

    def __init__(self) -> None:
        self._by_ends: dict[bytes, dict[bytes, dict[Atoms, list[T]]]] = defaultdict(dict)

    def add(self, pattern: Atoms, value: T) -> None:
        by_tail = self._by_ends[_literal(pattern)]
        by_tail.setdefault(_literal(pattern[::-1]), {}).setdefault(pattern, []).append(value)

    def including(self, pattern: Atoms) -> Iterator[T]:
        head, tail = _literal(pattern), _literal(pattern[::-1])
        for length in range(len(head) + 1):
            by_tail = self._by_ends.get(head[:length], {})
            for tail_length in range(len(tail) + 1) if by_tail else ():
                for outer, values in by_tail.get(tail[:tail_length], {}).items():
                    if includes(outer, pattern):
                        yield from values


def _literal(pattern: Atoms) -> bytes:
    start = bytearray()
    for atom in pattern:
        if not isinstance(atom, int):
            break
        start.append(atom)
    return bytes(start)
