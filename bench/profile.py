"""Where an operation's instructions go, by perf's samples of the guest's clock."""

import math
import os
import re
import signal
import subprocess
import time
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from bench import operations, work
from bench.daemon import Daemon
from bench.probe import DIRECTORY

PERIOD = 20_011  # a prime, so that samples fall all over a loop
SAMPLES = 10_000  # of each row
MOST_ROUNDS = 300
# The programs, and the kernel's functions that hardly anything else calls here.
OURS = re.compile(r"bpf|nofault|jhash|htab|lookup_nulls|migrate_|indirect_thunk")


def of_rows(rows: Collection[str]) -> dict[str, dict[str, float]]:
    """The instructions that one operation of each row spends in each function of the sensor."""
    costs = {name: operations.governed(name, None) for name in rows}
    with _sampling() as found:
        for name, cost in costs.items():
            count = operations.ROWS[name].count
            rounds = min(MOST_ROUNDS, math.ceil(SAMPLES * PERIOD / cost / count))
            operations.governed(name, None, rounds=rounds)
    return {
        name: _ours(found[f"@{name}"], costs[name] / found[f"@{name}"].total()) for name in rows
    }


def of_job(name: str, daemon: Daemon) -> dict[str, float]:
    """The same, of one whole run."""
    with _sampling() as found:
        work.cost(name, daemon)
    return _ours(sum(found.values(), Counter()), PERIOD)


def _ours(samples: Counter[str], scale: float) -> dict[str, float]:
    return {name: count * scale for name, count in samples.most_common() if OURS.search(name)}


@contextmanager
def _sampling() -> Iterator[dict[str, Counter[str]]]:
    """Of this process's children. Afterwards it holds the samples by their name and function."""
    data, found = DIRECTORY / "perf.data", defaultdict(Counter)
    data.unlink(missing_ok=True)
    Path("/proc/sys/net/core/bpf_jit_kallsyms").write_text("1")
    Path("/proc/sys/kernel/perf_cpu_time_max_percent").write_text("0")
    record = f"perf record -q -B -N --no-bpf-event -e cpu-clock:I -c {PERIOD} -o {data} -p"
    with subprocess.Popen([*record.split(), str(os.getpid())]) as perf:
        while not (data.exists() and data.stat().st_size):
            time.sleep(0.1)
        time.sleep(1)
        yield found
        perf.send_signal(signal.SIGINT)
    symbols = _symbols()
    script = subprocess.check_output(["perf", "script", "-i", data, "-F", "comm,ip"], text=True)
    for label, address in (line.strip().rsplit(None, 1) for line in script.splitlines()):
        place = bisect(symbols, (int(address, 16), "~")) - 1
        found[label][symbols[place][1] if int(address, 16) >> 63 else "user space"] += 1


@cache
def _symbols() -> list[tuple[int, str]]:
    return sorted(
        (int(address, 16), re.sub(r"^bpf_prog_\w{16}_", "bpf:", name))
        for address, _, name, *_ in map(str.split, Path("/proc/kallsyms").read_text().splitlines())
    )
