"""The benchmark's tables. Tetragon's figures were recorded once: see docs/performance.md."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from bench.operations import ROWS
from bench.work import JOBS

Figures = dict[str, dict[str, Any]]  # by column, then by row
Table = Iterator[list[str]]

# Its description, Tetragon's figure, and our target.
DAEMON = {
    "per_event": ("instructions per recorded event", "245,000", 100_000),
    "lost": ("lost of 100,000 distinct flagged opens", "25-35% of 2,000", 0),
    "idle_percent": ("percent of a core, idle", "", 0.1),
    "crowd_percent": ("the same, with 1,000 agents", "", 0.1),
    "per_agent": ("instructions to enrol one of those", "", None),
    "idle_megabytes": ("resident MB, idle", "59-66", 65),
    "flood_megabytes": ("the same, at the flood's peak", "59-66", 120),
    "map_megabytes": ("kernel MB of maps, idle", "", 64),
    "kernel_megabytes": ("kernel MB of maps and programs, idle", "", None),
    "crowd_megabytes": ("resident MB that 1,000 agents add", "", None),
    "crowd_kernel_megabytes": ("kernel MB that they add", "", None),
}
VARIANTS = {
    "1 rules": "1 rule",
    "governed": "32 rules",
    "1000 rules": "1,000 rules",
    "long": "1,000-byte path",
    "depth 10": "depth 10",
    "crowd": "1,000 agents",
    "strict": "baseline, hosts",
    "floating": "**/*.p12",
}
FUNCTIONS_SHOWN = 20


def report(counted: Figures, timed: Figures) -> str:
    """Takes what bench.measure found under an instruction clock, and under a real one."""
    tables = [_operations(counted, timed), _variants(counted), _work(counted, timed)]
    tables += [_daemon(counted), _commands(counted)]
    tables += [_profile(*each) for each in counted["profile"].items()]
    parts = ["\n".join(_aligned(rows)) for rows in map(list, tables) if len(rows) > 1]
    return "\n\n".join([counted["host"]["title"], *parts])


def _operations(counted: Figures, timed: Figures) -> Table:
    others = "Landlock", "opensnoop"
    yield ["Instructions", "bare", "added", "target", "met", *others, "Tetragon", "wall time"]
    for name, row in ROWS.items():
        if name in counted["governed"]:
            yield [
                row.description,
                _number(counted["bare"][name]),
                *_judged(_added(counted, "governed", name), row.target),
                *(_number(_added(counted, other.lower(), name)) for other in others),
                _number(row.tetragon),
                _ratio(timed, name),
            ]


def _variants(counted: Figures) -> Table:
    yield ["Instructions added", *VARIANTS.values()]
    for name in counted["long"]:
        yield [ROWS[name].description, *(_number(_added(counted, v, name)) for v in VARIANTS)]


def _work(counted: Figures, timed: Figures) -> Table:
    others = "daemon's", VARIANTS["floating"], "wall time"
    yield ["Real work", "bare, millions", "added, %", "target", "met", *others]
    for name, (description, _, target) in JOBS.items():
        if name in counted["governed"]:
            bare = counted["bare"][name]
            percent = 100 * _added(counted, "governed", name) / bare
            floating = _added(counted, "floating", name)
            yield [
                description,
                _number(bare / 1e6),
                *_judged(percent, target),
                _number(100 * counted["recording"][name] / bare),
                _number(floating and 100 * floating / bare),
                _ratio(timed, name),
            ]


def _daemon(counted: Figures) -> Table:
    yield ["Daemon", "measured", "target", "met", "Tetragon"]
    for name, (description, tetragon, target) in DAEMON.items():
        if name in counted["daemon"]:
            yield [description, *_judged(counted["daemon"][name], target), tetragon]


def _commands(counted: Figures) -> Table:
    yield ["Millions of instructions", "small state", "large state"]
    for command, large in counted["large"].items():
        yield [command, _number(counted["small"][command] / 1e6), _number(large / 1e6)]


def _profile(name: str, shares: dict[str, float]) -> Table:
    yield [f"Profile of {name}: {_number(sum(shares.values()))} in all", "instructions"]
    for function, share in islice(shares.items(), FUNCTIONS_SHOWN):
        yield [function, _number(share)]


def _added(figures: Figures, column: str, name: str) -> float | None:
    if name not in figures[column]:
        return None
    return figures[column][name] - figures["bare, long" if column == "long" else "bare"][name]


def _ratio(timed: Figures, name: str) -> str:
    governed = timed["governed"].get(name)
    return f"{governed / timed['bare'][name]:.2f}x" if governed else ""


def _judged(value: float, target: float | None) -> list[str]:
    met = "" if target is None else "yes" if value <= target else "NO"
    return [_number(value), _number(target), met]


def _number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "" if value is None else "failed"
    return f"{value:.2g}" if abs(value) < 10 else f"{value:,.0f}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(first), *map(str.rjust, cells, widths, strict=True)]).rstrip()
