"""Summaries of runs of records, by which queries and retention avoid reading them.

A row in an SQLite index costs as much as the record itself. A segment instead describes thousands
of records in four columns. Each has its distinct values as one text to search, and for each record
the number of its value.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import compress, count, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec

from ebpf_agent.audit.event import Event, Facts, read_facts
from ebpf_agent.audit.tree import HASH_SIZE, leaves

MAX_RECORDS = 4096
MAX_BYTES = 4 << 20
START, END = "\r", "\n"  # around each value
COLUMNS = ("kinds", "families", "directories", "names")
SHORT_HASH = 4
_FEW = 32  # values that are quicker found, or records that are quicker read, one by one
_ROW_BYTES = 80  # what a record takes beside its line
_ROUTINE = {"exec", "read", "write", "connect", "listen", "heartbeat", "checkpoint"}

# Whose account a record's space goes to: notable or routine, the user, the root agent, the agent.
Share = tuple[bool, int | None, str, str]
# A record meets a clue if one of these columns has that text in the record's value.
Clue = Sequence[tuple[str, bytes]]

Records = Sequence[Event] | Sequence[Facts]

_Family = tuple[int | None, str, str, tuple[str, ...], tuple[str, ...]]
_family = attrgetter("owner", "agent", "instance", "lineage", "ancestors")


class Segment(NamedTuple):
    first: int
    last: int
    earliest: int  # microseconds since 1970
    latest: int
    shares: bytes
    kinds: bytes
    families: bytes
    directories: bytes
    names: bytes
    ids: bytes
    hashes: bytes  # the start of each, by which an edit is traced to its record


SEGMENT_ROW = ", ".join((*Segment._fields, "signature"))


class Draft:
    """The segment that is being filled."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.times: list[int] = []
        self.bytes = 0
        self._sizes: list[int] = []
        self._hashes = bytearray()
        self._columns = [_Column() for _ in COLUMNS]

    @property
    def room(self) -> int:
        return MAX_RECORDS - len(self.ids) if self.bytes < MAX_BYTES else 0

    def add(self, records: Records, lines: Sequence[bytes], hashes: bytes) -> None:
        self._hashes += memoryview(hashes).cast("I")[:: HASH_SIZE // SHORT_HASH].tobytes()
        sizes = list(map(len, lines))
        self._sizes += sizes
        self.bytes += sum(sizes)
        self.ids += map(attrgetter("id"), records)
        self.times += map(attrgetter("time"), records)
        kinds, families, directories, names = self._columns
        kinds.add(map(attrgetter("op", "verdict"), records))
        families.add(map(_family, records))
        paths = list(map(str.rpartition, map(attrgetter("target"), records), repeat("/")))
        directories.add(map(itemgetter(0), paths))
        names.add(map(itemgetter(2), paths))

    def finish(self) -> Segment:
        kinds, families, directories, names = self._columns
        return Segment(
            self.ids[0],
            self.ids[-1],
            min(self.times) // 1000,
            max(self.times) // 1000,
            self._shares(),
            kinds.pack("\t".join),
            families.pack(_spell_family),
            directories.pack("{}/".format),
            names.pack(),
            struct.pack(f"<{len(self.ids)}q", *self.ids),
            bytes(self._hashes),
        )

    def _shares(self) -> bytes:
        kinds, families, *_ = self._columns
        notable = [_is_notable(*kind) for kind in kinds.values]
        totals = [0] * len(families.values), [0] * len(families.values)
        for kind, family, size in zip(kinds.codes, families.codes, self._sizes, strict=True):
            totals[notable[kind]][family] += size + _ROW_BYTES
        shares: dict[Share, int] = defaultdict(int)
        for is_notable, sizes in zip((False, True), totals, strict=True):
            for values, size in compress(zip(families.values, sizes, strict=True), sizes):
                shares[_share(is_notable, values)] += size
        return msgspec.msgpack.encode(shares)


def read_back(stored: Iterable[bytes]) -> tuple[list[Facts], list[bytes], bytes]:
    """What `Draft.add` takes, for lines from the log."""
    readable = [(facts, line) for line in stored if (facts := read_facts(line))]
    lines = [line for _, line in readable]
    return [facts for facts, _ in readable], lines, leaves(lines)


def summarise(records: Records, lines: Sequence[bytes], hashes: bytes, old: Segment) -> Segment:
    """A segment for these records, in the place of the old one."""
    draft = Draft()
    draft.add(records, lines, hashes)
    return draft.finish()._replace(first=old.first, last=old.last)


class _Column:
    def __init__(self) -> None:
        self.values: dict[Any, int] = defaultdict(count().__next__)
        self.codes: list[int] = []

    def add(self, values: Iterable[Hashable]) -> None:
        self.codes += map(self.values.__getitem__, values)

    def pack(self, spell: Callable[[Any], str] | None = None) -> bytes:
        """The number of records, the low bytes of their codes, the high bytes, and the values."""
        values = list(map(spell, self.values) if spell else self.values)
        text = (END + START).join(values)
        if text.count(END) >= len(values):
            text = (END + START).join(map(_one_line, values))
        codes = struct.pack(f"<{len(self.codes)}H", *self.codes)
        size = len(self.codes).to_bytes(2)
        return b"".join((size, codes[::2], codes[1::2], _encode(START + text + END)))


def needle(text: str, before: str = "", after: str = "") -> bytes:
    return _encode(before + _one_line(text) + after)


def candidates(clues: Sequence[Clue], columns: Mapping[str, bytes]) -> bytes:
    """A byte for each record of a segment, which is 0 if it fails a clue; or nothing if all do."""
    size = int.from_bytes(next(iter(columns.values()))[:2])
    text_at = 2 + 2 * size
    present = []
    for clue in clues:
        found = [(columns[name], text) for name, text in clue]
        if not (found := [each for each in found if each[0].find(each[1], text_at) >= 0]):
            return b""
        present.append(found)
    left, common = int.from_bytes(b"\1" * size), []
    for found in present:
        if (meeting := _having_rare(found, size)) is None:
            common.append(found)
        elif not (left := left & meeting):
            return b""
    for found in common:
        if left.bit_count() > _FEW:
            left = _having_common(found, left.to_bytes(size))
    return left.to_bytes(size) if left else b""


def _having_rare(found: Iterable[tuple[bytes, bytes]], size: int) -> int | None:
    """The records whose value holds a column's text, a byte each. None if many values do."""
    records, most, end = 0, _FEW, END.encode()
    for column, text in found:
        tables: dict[int, bytearray] = defaultdict(lambda: bytearray(256))
        code, done = 0, 2 + 2 * size
        while (at := column.find(text, done)) >= 0:
            if not (most := most - 1):
                return None
            code += column.count(end, done, at)
            tables[code >> 8][code & 255] = 1
            code, done = code + 1, column.index(end, at) + 1
        lows, highs = column[2 : 2 + size], column[2 + size : 2 + 2 * size]
        for high, table in tables.items():
            has_high = highs.translate(bytes(high) + b"\1" + bytes(255 - high))
            records |= int.from_bytes(lows.translate(table)) & int.from_bytes(has_high)
    return records


def _having_common(found: Iterable[tuple[bytes, bytes]], chosen: bytes) -> int:
    """The same among the chosen records, however many values hold the text."""
    size, end = len(chosen), END.encode()
    records, places = bytearray(size), _places(chosen)
    for column, text in found:
        codes = [column[2 + size + at] << 8 | column[2 + at] for at in places]
        values = column[2 + 2 * size :].split(end, max(codes) + 1)
        test = bytes.endswith if text.endswith(end) else bytes.__contains__
        text = text.removesuffix(end)
        if hits := {code for code in set(codes) if test(values[code], text)}:
            for at in compress(places, map(hits.__contains__, codes)):
                records[at] = 1
    return int.from_bytes(records)


def chosen_ids(ids: bytes, chosen: bytes) -> list[int]:
    return [int.from_bytes(ids[8 * at : 8 * at + 8], "little") for at in _places(chosen)]


def _places(chosen: bytes) -> list[int]:
    places, at = [], -1
    while (at := chosen.find(1, at + 1)) >= 0:
        places.append(at)
    return places


def share_of(record: Facts) -> Share:
    return _share(_is_notable(record.op, record.verdict), _family(record))


read_shares = msgspec.msgpack.Decoder(dict[Share, int]).decode


def _is_notable(op: str, verdict: str) -> bool:
    return verdict != "allow" or op not in _ROUTINE


def _share(notable: bool, family: _Family) -> Share:
    owner, agent, _, lineage, _ = family
    root = lineage[0] if lineage else agent
    return notable, owner, _plain(root), _plain(agent)


def _plain(name: str) -> str:
    return name if name.isascii() else ascii(name)


@lru_cache(maxsize=1024)
def _spell_family(family: _Family) -> str:
    owner, agent, instance, lineage, ancestors = family
    return "\t".join((str(owner), *dict.fromkeys((agent, instance, *lineage, *ancestors)), ""))


def _one_line(text: str) -> str:
    return text.replace(END, " ")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
