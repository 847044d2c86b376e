"""Running commands, and remembering which set-up steps are already done."""

import fcntl
import hashlib
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".dev"
VENV = ROOT / ".venv"


class DevError(Exception):
    """A failure that one message explains."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, cwd: Path = ROOT, env: Mapping[str, str] | None = None) -> None:
    """Runs a set-up command. Its output goes to stderr, as stdout belongs to the guest."""
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    if done.returncode:
        raise DevError(f"failed: {shlex.join(map(str, command))}")


def output(*command: str | Path) -> str:
    """What a query prints; nothing, if it knows no answer."""
    return subprocess.run(command, capture_output=True, text=True).stdout


@contextmanager
def lock(name: str) -> Iterator[None]:
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another ./dev to finish with the {name}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def once(stamp: Path, inputs: object, step: Callable[[], None]) -> None:
    """Runs `step` unless it has already succeeded with the same inputs.

    Keep the stamp inside what the step makes, so that deleting one deletes the other.
    """
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()

    def done() -> bool:
        return stamp.exists() and stamp.read_text() == digest

    if done():
        return
    with lock(stamp.stem):
        if not done():
            stamp.unlink(missing_ok=True)
            step()
            stamp.write_text(digest)
