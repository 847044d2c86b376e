"""`./dev test`: every check, with a summary at the end."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tools import programs
from tools.here import Here
from tools.steps import ROOT, VENV, DevError, say
from tools.vm import Guest

Check = tuple[str, Callable[[], int]]

# Each with the tests that `--all` runs in it.
GUESTS = [(Guest("6.1"), ""), (Guest("6.12", lsm=False), "not soak")]
MORE_GUESTS = [
    (Guest("6.12", append="preempt=full"), "hooks and not slow"),
    (Guest("6.1", lsm=False), "hooks and not slow"),
]
# Suites that need a guest to themselves. They run with `--all`, or when a path names them.
OWN_GUESTS = {
    "tests/hosts": Guest(systemd=True),
    "tests/bcc": Guest(lsm=False),
    "tests/cluster": Guest(memory="6G"),
}
GUEST_SECONDS = 60 * 60
NO_TESTS_COLLECTED = 5


def test(arguments: list[str], *, everything: bool, here: bool) -> int:
    """Runs all checks, even after one fails."""
    paths = [argument for argument in arguments if _file(argument).is_relative_to(ROOT / "tests")]
    options = [argument for argument in arguments if argument not in paths]
    checks = [] if paths else [*_linters()]
    checks += _suites(paths, options, everything, here)
    if everything and not paths:
        checks.append(("demo", partial(demo, Here() if here else Guest())))

    results = []
    for name, check in checks:
        say(name)
        start = time.monotonic()
        try:
            status = check()
        except DevError as error:
            print(f"dev: {error}", file=sys.stderr)
            status = 1
        # A filter such as -k may rightly leave one of the suites empty.
        empty = status == NO_TESTS_COLLECTED and bool(arguments)
        outcome = "empty" if empty else "FAILED" if status else "ok"
        results.append((outcome, name, time.monotonic() - start))

    say("Summary")
    for outcome, name, seconds in results:
        print(f"{outcome:7}{seconds:5.0f} s  {name}")
    tested = any(outcome == "ok" and "tests" in name for outcome, name, _ in results)
    return 0 if tested and all(outcome != "FAILED" for outcome, _, _ in results) else 1


def demo(guest: Guest | Here) -> int:
    return guest.run(["python", "-m", "demo"], timeout=GUEST_SECONDS / 2)


def _linters() -> Iterator[Check]:
    sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("[!.]*/**/*.[ch]"))
    yield "ruff check", partial(_host, "ruff", "check", ".", "dev")
    yield "ruff format", partial(_host, "ruff", "format", "--check", ".", "dev")
    yield "mypy", partial(_host, "mypy")
    yield "clang-format", partial(_host, "clang-format", "--dry-run", "-Werror", *sources)


def _suites(paths: list[str], options: list[str], everything: bool, here: bool) -> Iterator[Check]:
    def pytest(markers: str) -> list[str]:
        return ["pytest", "-m", markers if everything else "not slow", *options]

    named = [suite for suite in OWN_GUESTS if any(_is_in(suite, path) for path in paths)]
    programs.fetch(everything=everything or bool(named))
    if selected := _within("tests/unit", paths):
        yield "unit tests", partial(_host, *pytest(""), *selected)
    for suite in OWN_GUESTS if everything and not here else named:
        if selected := _within(suite, paths):
            command, guest = ["pytest", *options, *selected], OWN_GUESTS[suite]
            yield f"{suite} on {guest}", partial(guest.run, command, timeout=GUEST_SECONDS)
    if selected := _within("tests/kernel", paths):
        guests = [(Here(), "")] if here else GUESTS + (MORE_GUESTS if everything else [])
        for guest, markers in guests:
            guest = replace(guest, env={"EXPECTED_SENSOR": "lsm" if guest.lsm else "fmod_ret"})
            run = partial(guest.run, [*pytest(markers), *selected], timeout=GUEST_SECONDS)
            yield f"kernel tests on {guest}", run


def _within(suite: str, paths: list[str]) -> list[str]:
    """The part of `suite` that `paths` select; all of it, if there are none."""
    if not paths or any((ROOT / suite).is_relative_to(_file(path)) for path in paths):
        return [suite]
    return [path for path in paths if _is_in(suite, path)]


def _is_in(suite: str, path: str) -> bool:
    return _file(path).is_relative_to(ROOT / suite)


def _file(argument: str) -> Path:
    return ROOT / argument.partition("::")[0]


def _host(*command: str) -> int:
    env = {**os.environ, "PATH": f"{VENV / 'bin'}:{os.environ['PATH']}"}
    return subprocess.run(command, cwd=ROOT, env=env).returncode
