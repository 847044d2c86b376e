"""The array of cells that holds automata and lists, laid out as bpf/abi.h describes."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ebpf_agent.abi import MAX_CELLS, Cell
from ebpf_agent.policy.automaton import State, TooComplexError, Trie

# Plain numbers, as the inner loops can't afford an enum.
_OTHER, _EMIT, _PENDING = int(Cell.COLUMN_OTHER), int(Cell.COLUMN_EMIT), int(Cell.COLUMN_PENDING)
_SHIFT, _EMITS = int(Cell.VALUE_SHIFT), int(Cell.EMITS)
_TAG_MASK = (1 << Cell.TAG_BITS) - 1
_WIDTH = _PENDING + 1


class Cells:
    def __init__(self) -> None:
        # Index 0 serves as both the dead state and the empty list.
        self.array = array("I", [0]) * _WIDTH
        self.array[_OTHER] = _OTHER + 1

    def add_list(self, items: Iterable[int]) -> int:
        index, ordered = len(self.array), sorted(items)
        self.array.extend((len(ordered), *ordered))
        return index

    def add_automaton(self, trie: Trie, *, pending: bool) -> int:
        """Return the start state, which is the dead one if there are no patterns."""
        if not trie.emits:
            return 0
        states = trie.states()[1:]
        # Lists come first and stay clear of the rows, where an item could pass for a column.
        emits = self._emit_lists(trie, states)
        pendings = self._pending_lists(trie, states) if pending else {}
        lists: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for column, indices in (_EMIT, emits), (_PENDING, pendings):
            for number, index in indices.items():
                lists[number][column] = index

        columns = ((*s.moves, _OTHER, *lists.get(n, ())) for n, s in enumerate(states, 1))
        places = array("I", _pack(len(self.array), columns))
        end = places[-1] + _WIDTH
        if end > MAX_CELLS:
            raise TooComplexError(trie.sizes())
        values = [0, *(place << _SHIFT for place in places)]
        for number in emits:
            values[number] |= _EMITS
        cells = self.array
        cells.extend(array("I", [0]) * (end - len(cells)))
        for place, state in zip(places, states, strict=True):
            cells[place + _OTHER] = values[state.other] | _OTHER + 1
            for column, target in state.moves.items():
                cells[place + column] = values[target] | column + 1
        for number, own_lists in lists.items():
            for column, index in own_lists.items():
                cells[places[number - 1] + column] = index << _SHIFT | column + 1
        return places[0]

    def _emit_lists(self, trie: Trie, states: Sequence[State]) -> dict[int, int]:
        emits, indices = trie.emits, {}
        shared: dict[frozenset[int], int] = {}
        for number, state in enumerate(states, 1):
            if not emits.keys().isdisjoint(state.nodes):
                values = frozenset().union(*(emits.get(node, ()) for node in state.nodes))
                if values not in shared:
                    shared[values] = self._add_bounded(values, trie)
                indices[number] = shared[values]
        return indices

    def _pending_lists(self, trie: Trie, states: Sequence[State]) -> dict[int, int]:
        of_node: dict[int, int] = {}
        indices = {}
        for number in sorted({state.moves.get(ord("/"), state.other) for state in states} - {0}):
            nodes = [node for node in states[number - 1].nodes if node in trie.pending]
            for node in nodes:
                if node not in of_node:
                    of_node[node] = self._add_bounded(trie.pending[node], trie)
            if nodes:
                indices[number] = self._add_bounded((of_node[node] for node in nodes), trie)
        return indices

    def _add_bounded(self, items: Iterable[int], trie: Trie) -> int:
        if len(self.array) > MAX_CELLS:
            raise TooComplexError(trie.sizes())
        return self.add_list(items)

    def items(self, index: int) -> Sequence[int]:
        return self.array[index + 1 : index + 1 + self.array[index]]

    def column(self, state: int, column: int) -> int | None:
        """Return a state's cell for a column, if it has one."""
        cell = self.array[state + column]
        return cell if cell & _TAG_MASK == column + 1 else None

    def walk(self, state: int, subject: bytes) -> tuple[int, set[int]]:
        """Return the state that `subject` leads to, and all that was emitted on the way."""
        emitted: set[int] = set()
        for byte in subject:
            cell = self.column(state, byte) or self.array[state + _OTHER]
            state = cell >> _SHIFT
            if cell & _EMITS:
                emitted.update(self.items(self.array[state + _EMIT] >> _SHIFT))
        return state, emitted


def _pack(place: int, rows: Iterable[Iterable[int]]) -> Iterator[int]:
    """Give each row the first place after its predecessor's at which its columns are free."""
    taken = 0  # a bit for each cell from `place` on
    for columns in rows:
        blocked = mask = 0
        for column in columns:
            blocked |= taken >> column
            mask |= 1 << column
        gap = (blocked ^ (blocked + 1)).bit_length() - 1
        yield place + gap
        taken = (taken >> gap | mask) >> 1
        place += gap + 1
