"""Tables of one line a row, which give up their least useful columns to fit."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from ebpf_agent.text import printable

_GAP = 2
_MAX_CELL = 500  # characters


class Column(NamedTuple):
    heading: str
    rank: int  # the highest is dropped first
    least: int = 0  # the width that it may be cut to; 0 for never
    right: bool = False


def cell(text: str, style: str = "") -> Text:
    """Every word from outside passes through here, and so is never markup or a control code."""
    return Text.assemble((printable(text[:_MAX_CELL]), style))


def table(columns: Sequence[Column], rows: Sequence[Sequence[Text]], width: int) -> list[Text]:
    """The heading, and then the rows."""
    rows = [[cell(column.heading, "dim") for column in columns], *rows]
    widths = _widths(columns, rows, width)
    return [
        Text(" " * _GAP).join(_fit(row[n], size, columns[n].right) for n, size in widths.items())
        for row in rows
    ]


def _widths(columns: Sequence[Column], rows: Sequence[Sequence[Text]], room: int) -> dict[int, int]:
    wanted = {
        n: max(row[n].cell_len for row in rows)
        for n in range(len(columns))
        if any(row[n] for row in rows[1:])
    }
    share = max(room * 2 // 5, 12)  # the most that one column may insist on
    widths = {n: min(size, min(columns[n].least, share) or size) for n, size in wanted.items()}
    while (spare := room + _GAP - sum(size + _GAP for size in widths.values())) < 0:
        last = max(widths, key=lambda n: columns[n].rank, default=None)
        if last is None or not columns[last].rank:
            return widths
        del widths[last]
    while spare and (cut := [n for n in widths if widths[n] < wanted[n]][:spare]):
        for n in cut:
            widths[n] += 1
        spare -= len(cut)
    return widths


def _fit(text: Text, width: int, right: bool) -> Text:
    text.truncate(width, overflow="ellipsis")
    text.align("right" if right else "left", width)
    return text
