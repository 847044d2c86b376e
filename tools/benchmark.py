"""`./dev bench`, the host's half: one guest counts instructions, and another takes wall time."""

import json
import tempfile
from dataclasses import replace
from typing import Any

from bench.report import report
from tools.steps import CACHE, DevError, run, say
from tools.vm import Guest

PROBE = CACHE / "probe"
GUEST_SECONDS = 20 * 60


def benchmark(guest: Guest) -> int:
    run("gcc", "-O2", "-static", "-Wall", "-Werror", "bench/probe.c", "-o", PROBE)
    say(f"Counting instructions on {guest}")
    counted = _measure(replace(guest, count_instructions=True), "--flood")
    say("Taking wall time")
    timed = _measure(replace(guest, cpus=1))
    print(report(counted, timed))
    return 0


def _measure(guest: Guest, *options: str) -> Any:
    command = ["python", "-m", "bench.measure", str(PROBE), *options]
    with tempfile.TemporaryFile() as figures:
        if guest.run(command, timeout=GUEST_SECONDS, stdout=figures.fileno()):
            raise DevError("the measurement failed")
        figures.seek(0)
        return json.load(figures)
