"""The benchmark's tables. Tetragon's figures were recorded once: see docs/performance.md."""

from collections.abc import Iterator, Sequence
from typing import Any

# Measurement: its description, the instructions that Tetragon adds, and our target.
OPERATIONS = {
    "reopen": ("open and close, a file seen before", "12,300", 800),
    "open": ("the same, a new file", "12,300", 5000),
    "scatter": ("the same, a new file in a new directory", "12,300", 5000),
    "outsider": ("the same, by a process that is no agent", "not measured", 400),
    "import": ("the same, a new package, by a Python that is no agent", "not measured", 3000),
    "connect": ("socket, connect and close", "5,000", 1200),
    "spawn": ("fork, exec and exit, recorded", "490,000", 200_000),
    "bystander": ("the same, by a process that is no agent", "not measured", 30_000),
}
DAEMON = {
    "per_event": ("instructions per recorded event", "245,000", 100_000),
    "lost": ("lost of 100,000 distinct flagged opens", "25-35% of 2,000", 0),
    "idle_megabytes": ("resident MB, less the ring: idle", "59-66", 65),
    "flood_megabytes": ("the same, at the flood's peak", "59-66", 120),
}


def report(counted: dict[str, Any], timed: dict[str, Any]) -> str:
    """Takes what bench.measure printed under an instruction clock, and under a real one."""
    operations = [["Instructions", "bare", "added", "Tetragon", "target", "met", "wall time"]]
    for name, (description, tetragon, target) in OPERATIONS.items():
        bare = counted["bare"][name]
        added = _compared(counted["governed"][name] - bare, tetragon, target)
        ratio = timed["governed"][name] / timed["bare"][name]
        operations.append([description, f"{bare:,.0f}", *added, f"{ratio:.2f}x"])
    daemon = [["Daemon", "measured", "Tetragon", "target", "met"]]
    for name, (description, tetragon, target) in DAEMON.items():
        daemon.append([description, *_compared(counted[name], tetragon, target)])
    title = f"Linux {counted['release']}, {counted['sensor']} sensor"
    note = "Tetragon 1.7.0 was measured once, on Linux 6.1. Wall time is governed over bare."
    return "\n".join(["", title, "", *_table(operations), "", *_table(daemon), "", note])


def _compared(value: float, tetragon: str, target: int) -> list[str]:
    return [f"{value:,.0f}", tetragon, f"{target:,}", "yes" if value <= target else "NO"]


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(first), *map(str.rjust, cells, widths)])
