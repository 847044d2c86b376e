"""`./dev bench` and `./dev stress`. The benchmark's own code needs the venv, so it runs there."""

import os
from collections.abc import Sequence
from dataclasses import replace

from tools.build import PYTHON
from tools.steps import CACHE, ROOT, run
from tools.vm import Guest

STRESS_SECONDS = 60 * 60


def benchmark(guest: Guest, names: Sequence[str] = ()) -> int:
    _build_probe()
    options = [guest.kernel, "lsm" if guest.lsm else "fmod_ret"]
    os.chdir(ROOT)
    os.execv(PYTHON, [PYTHON, "-m", "bench.host", *options, *names])


def stress(guest: Guest, options: Sequence[str] = ()) -> int:
    _build_probe()
    guest = replace(guest, env={"EXPECTED_SENSOR": "lsm" if guest.lsm else "fmod_ret"})
    return guest.run(["pytest", "tests/stress", *options], timeout=STRESS_SECONDS)


def _build_probe() -> None:
    run("gcc", "-O2", "-static", "-Wall", "-Werror", "bench/probe.c", "-o", CACHE / "probe")
