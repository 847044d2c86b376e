"""Patterns into a deterministic automaton, by way of a trie."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

MAX_STATES = 250_000
MAX_STEPS = 5_000_000  # bounds the time, where states are few but each follows many patterns

_SLASH = ord("/")
_CONTINUATIONS = range(0x80, 0xC0)  # the bytes of a UTF-8 character after its first


class Wildcard(Enum):
    TEXT = auto()  # any bytes
    NAME = auto()  # any bytes but '/'
    DIRECTORIES = auto()  # any names, each with its '/'
    CHARACTER = auto()
    NAME_CHARACTER = auto()


Token = bytes | range | Wildcard
Pattern = Sequence[Token]


class State(NamedTuple):
    """Other states are named by their index: 0 is the dead one, and 1 the start."""

    moves: dict[int, int]
    other: int
    nodes: Sequence[int]


class TooComplexError(Exception):
    def __init__(self, blame: Counter[int]) -> None:
        self.rules = [rule for rule, _ in blame.most_common()]


class Trie:
    """A nondeterministic automaton in which patterns share the nodes of a common beginning."""

    def __init__(self) -> None:
        self.emits: defaultdict[int, set[int]] = defaultdict(set)
        # For each node that is live after a '/', the values that further names lead to.
        self.pending: defaultdict[int, set[int]] = defaultdict(set)
        self._moves: list[dict[int, tuple[int, ...]]] = [{}]
        self._other: list[tuple[int, ...]] = [()]
        self._owners = [0]
        self._skips: dict[int, set[int]] = {}  # the nodes that one leads to on no input
        self._literals: dict[int, int] = {}
        self._ranges: dict[tuple[int, range], int] = {}
        self._wildcards: dict[tuple[int, Wildcard], tuple[int, int]] = {}

    def add(self, pattern: Pattern, value: int, rule: int) -> None:
        """Emit `value` as soon as the input so far matches. `rule` is blamed for the cost."""
        node, after_slash = 0, False
        for index, token in enumerate(pattern):
            if isinstance(token, bytes):
                if after_slash and token != b"\0":
                    self.pending[node].add(value)
                node = self._literal(node, token, rule)
            elif isinstance(token, range):
                node = self._range(node, token, rule)
            else:
                # A rule's patterns share a closing `*`, or "*a*" and "*b*" would each need a bit.
                closing = token is Wildcard.NAME and pattern[index + 1 :] == [b"/", b"\0"]
                key = (~value if closing else node, token)
                if key not in self._wildcards:
                    self._wildcards[key] = self._wildcard(token, rule)
                self._skips.setdefault(node, set()).add(self._wildcards[key][0])
                entry, node = self._wildcards[key]
                self.pending[entry].add(value)
            after_slash = token == b"/"
        self.emits[node].add(value)
        if len(self._owners) > MAX_STATES:
            raise TooComplexError(self.sizes())

    def states(self) -> list[State]:
        """Carry out the subset construction."""
        moves, others, skips = self._moves, self._other, self._skips
        subsets: list[tuple[int, ...]] = [(), (0,)]
        numbers = {(): 0, (0,): 1}

        def number(nodes: tuple[int, ...]) -> int:
            found = numbers.get(nodes)
            if found is None:
                subset = nodes if len(nodes) == 1 else tuple(sorted(set(nodes)))
                found = numbers[nodes] = numbers.setdefault(subset, len(subsets))
                if found == len(subsets):
                    subsets.append(subset)
            return found

        states, steps = [], 0
        for subset in subsets:  # which grows meanwhile
            nodes = list(subset)
            for node in nodes:
                if node in skips:
                    nodes += skips[node].difference(nodes)
            targets: dict[int, tuple[int, ...]] = {}
            rest: tuple[int, ...] = ()
            for node in nodes:
                own, other = moves[node], others[node]
                if other:
                    for byte in targets.keys() - own.keys():
                        targets[byte] += other
                for byte, target in own.items():
                    targets[byte] = targets.get(byte, rest) + target
                rest += other
            default = number(rest)
            row = {byte: n for byte, target in targets.items() if (n := number(target)) != default}
            states.append(State(row, default, subset if len(nodes) == len(subset) else nodes))
            steps += len(nodes) * (len(targets) + 1)
            if len(subsets) > MAX_STATES or steps > MAX_STEPS:
                raise TooComplexError(self._blame(subsets))
        return states

    def sizes(self) -> Counter[int]:
        """Count the nodes that each rule added."""
        return Counter(self._owners[1:])

    def _blame(self, subsets: list[tuple[int, ...]]) -> Counter[int]:
        """A node in half of the states doubles their number; one in all or few adds little."""
        blame: Counter[int] = Counter()
        for node, count in Counter(node for subset in subsets for node in subset).items():
            blame[self._owners[node]] += count * (len(subsets) - count)
        return blame

    def _literal(self, node: int, text: bytes, rule: int) -> int:
        for byte in text:
            child = self._literals.get(node << 8 | byte)
            if child is None:
                child = self._literals[node << 8 | byte] = self._node(rule)
                moves = self._moves[node]
                moves[byte] = (*moves.get(byte, self._other[node]), child)
            node = child
        return node

    def _range(self, node: int, span: range, rule: int) -> int:
        if (node, span) not in self._ranges:
            self._ranges[node, span] = child = self._node(rule)
            self._connect(node, span, child)
        return self._ranges[node, span]

    def _wildcard(self, wildcard: Wildcard, rule: int) -> tuple[int, int]:
        """Return the nodes at which a wildcard begins and ends."""
        entry = end = self._node(rule)
        if wildcard in (Wildcard.TEXT, Wildcard.NAME):
            self._other[entry] = (entry,)
        elif wildcard is Wildcard.DIRECTORIES:
            within = self._node(rule)
            self._other[entry] = self._other[within] = (within,)
            self._moves[within][_SLASH] = (entry,)
        else:
            end = self._node(rule)
            self._other[entry] = (end,)
            self._moves[entry] = dict.fromkeys((0, *_CONTINUATIONS), ())
            self._connect(end, _CONTINUATIONS, end)
        if wildcard in (Wildcard.NAME, Wildcard.NAME_CHARACTER):
            self._moves[entry][_SLASH] = ()
        return entry, end

    def _connect(self, node: int, span: Iterable[int], target: int) -> None:
        moves = self._moves[node]
        for byte in span:
            moves[byte] = (*moves.get(byte, self._other[node]), target)

    def _node(self, rule: int) -> int:
        self._moves.append({})
        self._other.append(())
        self._owners.append(rule)
        return len(self._owners) - 1
