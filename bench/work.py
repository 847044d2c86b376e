"""Real programs at work, on sources that come with Python and with this project."""

import ensurepip
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.daemon import Daemon
from bench.probe import DIRECTORY, Probe
from tools.steps import CACHE, ROOT, run

ARCHIVE = CACHE / "bench-work.tar"
PLACE = DIRECTORY / "workspace/work"
_PIP = "python -m pip install -q --no-index --no-compile --disable-pip-version-check"

# Its description, its script, and the percentage that governing it may add.
JOBS = {
    "build": ("a C build", "rm -f c/*.o; make -s -C c CFLAGS=-O2 $(cd c; ls | sed s/c$/o/)", 1),
    "status": ("git status", "git -C tree status --short", 5),
    "grep": ("grep -r", "! grep -r --exclude-dir=.git 'no such words' tree", 5),
    "tests": ("a Python test run", "python -m pytest -q -c /dev/null test_redact.py -k url", 5),
    "install": (
        "pip install",
        f"rm -rf site; {_PIP} --target site --root-user-action ignore *.whl",
        5,
    ),
}


def pack() -> None:
    """On the host, since a guest reads one large file much faster than many small ones."""
    with tempfile.TemporaryDirectory() as name:
        place = Path(name)
        for kind in "stdlib", "purelib":
            library = Path(sysconfig.get_path(kind))
            for source in (path.relative_to(library) for path in library.rglob("*.py")):
                if "site-packages" not in source.parts:
                    copy = place / "tree" / kind / source
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(library / source, copy)
        git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.com"]
        # Only times and sizes survive the archive.
        settings = [["config", "core.checkStat", "minimal"], ["config", "core.trustCtime", "false"]]
        for step in ["init", "-q"], *settings, ["add", "."], ["commit", "-qm", "Start"]:
            run(*git, *step, cwd=place / "tree")
        run(*git, "gc", "-q", cwd=place / "tree")
        shutil.copytree(ROOT / "tests/kernel/probes", place / "c")
        shutil.copy(ROOT / "tests/unit/test_redact.py", place)
        wheels = [Path(ensurepip.__file__).with_name("_bundled"), Path("/usr/share/python-wheels")]
        shutil.copy(next(wheel for each in wheels for wheel in each.glob("pip-*.whl")), place)
        run("tar", "cf", ARCHIVE, "-C", place, ".")


def unpack() -> None:
    PLACE.mkdir(parents=True)
    subprocess.run(["tar", "xof", ARCHIVE, "-C", PLACE], check=True)


def cost(name: str, daemon: Daemon | None = None) -> tuple[float, float]:
    """The CPU time of one run, and what it adds to the idle daemon's. Each run is a new agent's,
    after an rmdir, so the sensor remembers nothing of it."""
    (PLACE / "gone").mkdir()
    (PLACE / "gone").rmdir()
    with Probe("strict" if daemon else None) as probe:
        time.sleep(3)  # until the daemon has seen to this agent's start, and the last one's end
        idle = daemon.idle_percent(10) / 100 if daemon else 0
        before, start = daemon.settle() if daemon else 0, time.monotonic_ns()
        with _never_idle():
            probe.do("script", f"cd {PLACE}; ({JOBS[name][1]}) >/dev/null")
        used = daemon.settle(lingering=True) - before if daemon else 0
        used -= round(idle * (time.monotonic_ns() - start))
        return probe.end(), used


@contextmanager
def _never_idle() -> Iterator[None]:
    """Each wait for the host's files would make an instruction clock leap to the next timer, and
    so charge a job of one second with many seconds of the daemon's chores."""
    with subprocess.Popen(["chrt", "--idle", "0", "sh", "-c", "while :; do :; done"]) as spinner:
        try:
            yield
        finally:
            spinner.kill()
