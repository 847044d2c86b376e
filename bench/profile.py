"""Where an operation's instructions go, by perf's samples of the guest's clock."""

import math
import os
import re
import signal
import subprocess
import time
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from bench import operations
from bench.probe import DIRECTORY

PERIOD = 20_011  # a prime, so that samples fall all over a loop
SAMPLES = 10_000  # of each row
MOST_ROUNDS = 300
# The programs, and the kernel's functions that hardly anything else calls here.
OURS = re.compile(r"bpf|nofault|jhash|htab|lookup_nulls|migrate_|indirect_thunk")


def profile(rows: Collection[str]) -> dict[str, dict[str, float]]:
    """The instructions that one operation of each row spends in each function of the sensor."""
    costs = {name: operations.governed(name, None) for name in rows}
    data = DIRECTORY / "perf.data"
    Path("/proc/sys/net/core/bpf_jit_kallsyms").write_text("1")
    Path("/proc/sys/kernel/perf_cpu_time_max_percent").write_text("0")
    record = f"perf record -q -B -N --no-bpf-event -e cpu-clock:I -c {PERIOD} -o {data} -p"
    with subprocess.Popen([*record.split(), str(os.getpid())]) as perf:
        while not (data.exists() and data.stat().st_size):
            time.sleep(0.1)
        time.sleep(1)
        for name, cost in costs.items():
            count = operations.ROWS[name].count
            rounds = min(MOST_ROUNDS, math.ceil(SAMPLES * PERIOD / cost / count))
            operations.governed(name, None, rounds=rounds)
        perf.send_signal(signal.SIGINT)
    found = _samples(data, [f"@{name}" for name in rows])
    return {
        name: {
            function: count * costs[name] / found[f"@{name}"].total()
            for function, count in found[f"@{name}"].most_common()
            if OURS.search(function)
        }
        for name in rows
    }


def _samples(data: Path, labels: Collection[str]) -> dict[str, Counter[str]]:
    symbols = sorted(
        (int(address, 16), re.sub(r"^bpf_prog_\w{16}_", "bpf:", name))
        for address, _, name, *_ in map(str.split, Path("/proc/kallsyms").read_text().splitlines())
    )
    script = ["perf", "script", "-i", data, "-F", "comm,ip", "--comms", ",".join(labels)]
    found = defaultdict(Counter)
    for label, address in map(str.split, subprocess.check_output(script, text=True).splitlines()):
        place = bisect(symbols, (int(address, 16), "~")) - 1
        found[label][symbols[place][1] if int(address, 16) >> 63 else "user space"] += 1
    return found
