"""Finding records: the index narrows them down, and their lines have the last word."""

import fnmatch
import json
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ebpf_agent.audit import index
from ebpf_agent.audit.event import Facts, moment_of, read_facts
from ebpf_agent.audit.index import END, START, Clue, needle

# A page ends after this many rows or bytes, to bound its memory and its hold on the WAL.
_PAGE_ROWS = 100_000
_PAGE_BYTES = 1 << 20
_MAX_INTEGER = 2**63 - 1
_MAX_CLUES = 16
_LINES = "SELECT id, CAST(line AS BLOB) FROM events WHERE"


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """An event must meet every condition that is set."""

    id: int | None = None
    agent: str | None = None  # an ID or an instance, with its sub-agents
    since: int | None = None  # nanoseconds since 1970, inclusive, to the microsecond
    until: int | None = None  # likewise
    ops: Sequence[str] = ()
    target: str | None = None  # exact, or a glob if it has * or ?
    verdicts: Sequence[str] = ()
    owner: int | None = None  # only instances that this user started; None for root


class Page(NamedTuple):
    lines: list[bytes]
    last: int  # the `after` of the next query
    done: bool  # the end of the log was reached; until then even an empty page has a next one


def page(db: sqlite3.Connection, filter: Filter, after: int, limit: int) -> Page:
    after, search = _clamped(after), _Search(db, filter)
    lines, size = [], 0
    for seen, (number, line) in enumerate(search.rows(after, "ASC"), 1):
        if search.matches(line):
            lines.append(line)
            size += len(line)
        if len(lines) >= limit or size >= _PAGE_BYTES or seen >= _PAGE_ROWS:
            return Page(lines, number, number >= search.newest)
    return Page(lines, max(after, search.newest), True)


def newest_first(db: sqlite3.Connection, filter: Filter) -> Iterator[bytes]:
    search = _Search(db, filter)
    return (line for _, line in search.rows(0, "DESC") if search.matches(line))


class _Search:
    def __init__(self, db: sqlite3.Connection, filter: Filter) -> None:
        self._db, self._id = db, filter.id
        self._since = _clamped(-_MAX_INTEGER if filter.since is None else filter.since) // 1000
        self._until = _clamped(_MAX_INTEGER if filter.until is None else filter.until) // 1000
        self._clues = list(_clues(filter))[:_MAX_CLUES]
        self._tests = list(self._conditions(filter))
        self.newest: int = db.execute("SELECT ifnull(max(id), 0) FROM events").fetchone()[0]

    def matches(self, line: bytes) -> bool:
        if not self._tests:
            return True
        if not (facts := read_facts(line)):
            return False
        for test in self._tests:  # noqa: SIM110 (twice as fast as all)
            if not test(facts):
                return False
        return True

    def rows(self, after: int, order: str) -> Iterator[tuple[int, bytes]]:
        """All that may match."""
        db = self._db
        if self._id is not None:
            yield from db.execute(f"{_LINES} id = ? AND id > ?", [_clamped(self._id), after])
            return
        [indexed] = db.execute("SELECT ifnull(max(last), 0) FROM segments").fetchone()
        rest = db.execute(f"{_LINES} id > ? ORDER BY id {order}", [max(after, indexed)])
        for part in (self._indexed_rows(after, order), rest)[:: 1 if order == "ASC" else -1]:
            yield from part

    def _indexed_rows(self, after: int, order: str) -> Iterator[tuple[int, bytes]]:
        db, names = self._db, sorted({name for clue in self._clues for name, _ in clue})
        segments = db.execute(
            f"SELECT {', '.join(['first', 'last', *names])} FROM segments"
            f" WHERE last > ? AND latest >= ? AND earliest <= ? ORDER BY last {order}",
            [after, self._since, self._until],
        )
        for first, last, *columns in segments:
            if not names:
                yield from db.execute(
                    f"{_LINES} id > ? AND id <= ? ORDER BY id {order}",
                    [max(after, first - 1), last],
                )
            elif chosen := index.candidates(self._clues, dict(zip(names, columns, strict=True))):
                [ids] = db.execute("SELECT ids FROM segments WHERE last = ?", [last]).fetchone()
                yield from db.execute(
                    f"{_LINES} id IN (SELECT value FROM json_each(?) WHERE value > ?)"
                    f" ORDER BY id {order}",
                    [json.dumps(index.chosen_ids(ids, chosen)), after],
                )

    def _conditions(self, filter: Filter) -> Iterator[Callable[[Facts], object]]:
        if filter.owner is not None:
            yield lambda it: it.owner == filter.owner
        if agent := filter.agent:
            yield lambda it: agent in (it.agent, it.instance, *it.lineage, *it.ancestors)
        if filter.since is not None or filter.until is not None:
            since, until = moment_of(self._since), moment_of(self._until)
            yield lambda it: since <= it.moment <= until
        if filter.ops:
            yield lambda it: it.op in filter.ops
        if filter.verdicts:
            yield lambda it: it.verdict in filter.verdicts
        if filter.target:
            glob = re.compile(fnmatch.translate(filter.target.replace("[", "[[]")))
            yield lambda it: glob.match(it.target)


def _clues(filter: Filter) -> Iterator[Clue]:
    """What the index must show of any record that matches."""
    if filter.verdicts:
        yield [("kinds", needle(verdict, "\t", END)) for verdict in set(filter.verdicts)]
    if filter.ops:
        yield [("kinds", needle(op, START, "\t")) for op in set(filter.ops)]
    if filter.agent:
        yield [("families", needle(filter.agent, "\t", "\t"))]
    if filter.owner is not None:
        yield [("families", needle(str(filter.owner), START, "\t"))]
    literals = re.split(r"[*?]", filter.target or "")
    for number, literal in enumerate(literals):
        is_first, is_last = number == 0, number == len(literals) - 1
        directory, slash, name = literal.rpartition("/")
        if slash:
            edges = START if is_first else "", END if is_last else ""
            yield [("directories", needle(directory + slash, *edges))]
        if name:
            in_name = (
                "names",
                needle(name, START if slash or is_first else "", END if is_last else ""),
            )
            yield [in_name] if is_last else [in_name, ("directories", needle(slash + name))]


def _clamped(number: int) -> int:
    return max(-_MAX_INTEGER, min(number, _MAX_INTEGER))
