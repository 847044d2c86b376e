"""Chooses what the report shows of a run of any size, with violations first."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_agent.explain.processes import Process
from ebpf_agent.explain.summary import Row, Summary, Tally

SLOTS = 120  # of the timeline
_LANES = {
    "exec": "Execs",
    "read": "Reads",
    "write": "Writes",
    "connect": "Network",
    "listen": "Network",
}
_MAX_BRANCHES = 400
_MAX_DEPTH = 24
_MAX_CHILDREN = 40  # of one command, beside those that lead to a violation


class Bar(NamedTuple):
    slot: int
    height: float  # from 0 to 1
    times: int
    tone: str


@dataclass
class Branch:
    process: Process
    tally: Tally | None
    times: int = 1
    children: list[Branch] = field(default_factory=list)
    hidden: int = 0  # children


class Directory(NamedTuple):
    path: str
    files: list[tuple[str, Tally]]
    refused: int
    flagged: int
    written: int  # files


def lanes(rows: Sequence[Row], start: float, span: float) -> dict[str, list[Bar]]:
    counts = {name: Counter[tuple[int, str]]() for name in (*_LANES.values(), "Violations")}
    for row in rows:
        if lane := "Violations" if row.tone else _LANES.get(row.op):
            slot = min(int((row.time - start) / (span or 1) * SLOTS), SLOTS - 1)
            counts[lane][slot, row.tone] += row.times
    return {name: _bars(lane) for name, lane in counts.items() if lane}


def _bars(counts: Counter[tuple[int, str]]) -> list[Bar]:
    most = max(counts.values())
    return [
        Bar(slot, 1 if tone else max(math.sqrt(times / most), 0.15), times, tone)
        for (slot, tone), times in sorted(counts.items())  # so a refusal is drawn over a flag
    ]


def branches(summary: Summary) -> tuple[list[Branch], int]:
    """The top of the process tree, and how many of its roots are left out."""
    guilty: set[Process] = set()
    for offender in list(summary.offenders)[:_MAX_BRANCHES]:
        for process in offender.ancestry():
            if process in guilty:
                break
            guilty.add(process)
    top = Branch(Process("", {}, None, summary.tree.roots), None)
    queue, room = deque([(top, 0)]), _MAX_BRANCHES
    while queue:
        branch, depth = queue.popleft()
        leaves: dict[str, Branch] = {}
        for child in branch.process.children:
            is_plain_leaf = not child.children and child not in summary.offenders
            fits = room > 0 and len(branch.children) < _MAX_CHILDREN
            if is_plain_leaf and child.command in leaves:
                leaves[child.command].times += 1
            elif depth < _MAX_DEPTH and (fits or child in guilty):
                shown = Branch(child, summary.offenders.get(child))
                branch.children.append(shown)
                queue.append((shown, depth + 1))
                room -= 1
                if is_plain_leaf:
                    leaves[child.command] = shown
            else:
                branch.hidden += 1
    return top.children, top.hidden


def ranked(things: Mapping[str, Tally]) -> list[tuple[str, Tally]]:
    def rank(item: tuple[str, Tally]) -> tuple[bool, bool, bool, str]:
        name, tally = item
        return not tally.refused, not tally.flagged, not tally.ops["write"], name

    return sorted(things.items(), key=rank)


def directories(files: Mapping[str, Tally]) -> list[Directory]:
    grouped = defaultdict[str, list[tuple[str, Tally]]](list)
    for path, tally in ranked(files):
        directory, _, name = path.rpartition("/")
        grouped[f"{directory}/"].append((name, tally))
    return [
        Directory(
            path,
            entries,
            refused=sum(tally.refused for _, tally in entries),
            flagged=sum(tally.flagged for _, tally in entries),
            written=sum(tally.ops["write"] > tally.refused for _, tally in entries),
        )
        for path, entries in grouped.items()
    ]
