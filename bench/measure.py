"""The guest's half: takes the measurements, and prints them as JSON.

Figures are nanoseconds of the guest's clock, which are instructions under `-icount`.
Usage: python -m bench.measure PROBE [--flood]
"""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from bench.daemon import Daemon

DIRECTORY = Path("/tmp/bench")
PROBE = DIRECTORY / "probe"
INTERPRETER = DIRECTORY / "python"  # the probe, under a name that makes discovery watch its opens
PACKAGE = "__pycache__/__init__.cpython-311.pyc"  # the name that takes discovery longest to dismiss
PREFIX = f"{DIRECTORY}/workspace/project/src/components/modules-"  # 58 bytes with its number
ROUNDS = 5
BATCHES = {
    "reopen": 5000,
    "open": 2000,
    "scatter": 400,
    "import": 400,
    "connect": 5000,
    "spawn": 200,
}
FLOOD = 100_000


class Probe:
    def __init__(self, profile: str | None = None, program: Path = PROBE) -> None:
        """Starts probe.c: as an agent, if given a profile."""
        run = ["ebpf-agent", "run", "--id", profile, "--profile", profile, "--"] if profile else []
        self._process = subprocess.Popen(
            [*run, program, PREFIX], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.batch("connect", 0, 1)

    def batch(
        self, operation: str, first: int, count: int, clock: int = time.CLOCK_MONOTONIC
    ) -> tuple[int, int]:
        """The time taken, and the reading of `clock` at the end."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(f"{operation} {first} {count} {clock}\n".encode())
        error, elapsed, reading = map(int, self._process.stdout.readline().split())
        if error:
            raise OSError(error, os.strerror(error), operation)
        return elapsed, reading

    def cost(self, operation: str, daemon: Daemon | None = None) -> float:
        """Of one operation, with all that it makes the daemon do, then or afterwards."""
        count = BATCHES[operation]
        totals = []
        for first in range(0, ROUNDS * count, count):
            first = first if operation in ("open", "scatter", "import") else FLOOD
            if daemon:
                elapsed, used = self.batch(operation, first, count, daemon.clock)
                totals.append(elapsed + daemon.settle() - used)
            else:
                totals.append(self.batch(operation, first, count)[0])
        return median(totals) / count


def main(probe: str, *options: str) -> None:
    if "THROWAWAY_GUEST" not in os.environ:
        sys.exit("The benchmark loads BPF programs. Start it with ./dev bench")
    Path(PREFIX).parent.mkdir(parents=True)
    for copy in PROBE, INTERPRETER:
        shutil.copy(probe, copy)
    flood = "--flood" in options

    progress("with no daemon")
    outsider = Probe()
    outsider.batch("create", 0, FLOOD if flood else ROUNDS * BATCHES["open"])
    outsider.batch("create", FLOOD, 1)
    for number in range(ROUNDS * BATCHES["scatter"]):
        Path(f"{PREFIX}{number:04}/{PACKAGE}").parent.mkdir(parents=True)
        for name in "f", PACKAGE:
            Path(f"{PREFIX}{number:04}/{name}").touch()
    bare = {operation: outsider.cost(operation) for operation in BATCHES}

    progress("with the daemon")
    daemon = Daemon(DIRECTORY, f"{PREFIX}*")
    figures = {"sensor": daemon.status()["sensor"], "release": os.uname().release}
    figures["idle_megabytes"] = daemon.megabytes("VmRSS")
    confirm_enforcement()
    agent = Probe("allow")
    daemon.settle()
    governed = {
        operation: agent.cost(operation, daemon) for operation in BATCHES if operation != "import"
    }
    governed["import"] = Probe(program=INTERPRETER).cost("import", daemon)
    bare["outsider"], governed["outsider"] = bare["reopen"], outsider.cost("reopen", daemon)
    bare["bystander"], governed["bystander"] = bare["spawn"], outsider.cost("spawn", daemon)
    if flood:
        progress(f"{FLOOD:,} flagged opens")
        figures |= measure_flood(daemon)
    print(json.dumps({**figures, "bare": bare, "governed": governed}))


def confirm_enforcement() -> None:
    """A sensor that does nothing would measure very well."""
    try:
        Probe("deny").batch("open", FLOOD, 1)
    except OSError as error:
        if error.errno == errno.EACCES:
            return
        raise
    sys.exit("bench: a denied open went ahead")


def measure_flood(daemon: Daemon) -> dict[str, float]:
    agent = Probe("flag")
    before, start = daemon.status(), daemon.settle()
    daemon.reset_peak()
    agent.batch("open", 0, FLOOD)
    used = daemon.settle() - start
    peak, after = daemon.megabytes("VmHWM"), daemon.status()
    stored = after["events"] - before["events"]
    return {
        "per_event": used / stored,
        "lost": max(after["events_lost"] - before["events_lost"], FLOOD - stored),
        "flood_megabytes": peak,
    }


def progress(stage: str) -> None:
    print(f"Measuring: {stage}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
