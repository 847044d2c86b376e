"""The host's half: one guest counts instructions, and another takes wall time.

Usage: python -m bench.host KERNEL SENSOR [NAME...]
"""

import json
import signal
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from bench import commands, log, work
from bench.operations import ROWS
from bench.report import Figures, report
from ebpf_agent.audit.schema import VERSION
from tools import apt
from tools.programs import bcc
from tools.steps import CACHE, DevError, once, say
from tools.vm import Guest

GUEST_SECONDS = 30 * 60
GROUPS = {"operations": ROWS, "work": work.JOBS}
PARTS = [
    "variants",
    "landlock",
    "opensnoop",
    "idle",
    "flood",
    "crowd",
    "commands",
    "wall",
    "ingest",
]
EXTRAS = ["profile"]


def main(kernel: str, sensor: str, *wanted: str) -> None:
    known = [*GROUPS, *ROWS, *work.JOBS, *PARTS, *EXTRAS]
    if unknown := set(wanted) - set(known):
        raise DevError(f"nothing is called {min(unknown)}; choose from {', '.join(known)}")
    everything = [*GROUPS, *(part for part in PARTS if part != "opensnoop" or kernel == "6.1")]
    names = [name for each in wanted or everything for name in GROUPS.get(each, [each])]
    guest, figures = Guest(kernel, sensor == "lsm"), defaultdict(dict)
    if set(names) != {"ingest"}:
        prepare(names)
        say(f"Counting instructions on {guest}")
        memory = "8G" if "commands" in names else guest.memory
        counted = measure(replace(guest, count_instructions=True, memory=memory), names)
        if "wall" in names:
            say("Taking wall time")
            timed = [name for name in names if name in ROWS or name in work.JOBS]
            figures = measure(replace(guest, cpus=1), timed)
        print(report(counted, figures), end="\n\n")
    if "ingest" in names:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            log.measure_ingest(Path(directory))


def prepare(names: list[str]) -> None:
    if work.JOBS.keys() & set(names):
        apt.install(["make"])
        once(work.ARCHIVE.with_suffix(".stamp"), Path(work.__file__).read_bytes(), work.pack)
    if "opensnoop" in names:
        bcc.fetch(everything=True)
    if "profile" in names:
        apt.install(["linux-perf"])
    if "commands" in names:
        once(commands.LARGE_LOG / "log.stamp", (commands.EVENTS, VERSION), commands.make_large_log)


def measure(guest: Guest, names: list[str]) -> Figures:
    figures: Figures = defaultdict(dict)
    with (CACHE / "bench.json").open("w+") as lines:
        command = ["python", "-m", "bench.measure", *names]
        if guest.run(command, timeout=GUEST_SECONDS, stdout=lines.fileno()):
            raise DevError(f"the measurement failed; {lines.name} has its figures until then")
        lines.seek(0)
        for column, row, figure in map(json.loads, lines):
            figures[column][row] = figure
    return figures


if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGHUP:  # unwinding is what stops the guest
        signal.signal(number, signal.default_int_handler)
    try:
        main(*sys.argv[1:])
    except DevError as error:
        print(f"dev: {error}", file=sys.stderr)
        sys.exit(125)
