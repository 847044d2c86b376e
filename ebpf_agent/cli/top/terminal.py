"""Runs `top` on a terminal. A thread asks the daemon, so that keys work however slow that is."""

import io
import os
import re
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group

from ebpf_agent.api.client import connect
from ebpf_agent.cli.top import frame
from ebpf_agent.cli.top.monitor import Monitor, Snapshot
from ebpf_agent.errors import Error, ForbiddenError

_INTERVAL = 1.0  # seconds between looks at the daemon
_PATIENCE = 10  # seconds
_TICK = 0.1  # seconds between checks for something new to draw

_KEY = re.compile(rb"\x1b[\[O]([0-9;]*.)|(.)", re.DOTALL)
_QUIT = b"q", b"Q", b"\x04"
# By the end of the key's escape sequence, or by its character: rows and pages to scroll.
_SEQUENCES = {b"A": (-1, 0), b"B": (1, 0), b"5~": (0, -1), b"6~": (0, 1)}
_CHARACTERS = {b"k": (-1, 0), b"j": (1, 0), b"b": (0, -1), b" ": (0, 1)}


class _Watcher(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.snapshot: Snapshot | None = None
        self.trouble = ""
        self.failure: Exception | None = None
        self.stopped = threading.Event()

    def run(self) -> None:
        while not self.stopped.is_set() and not self.failure:
            try:
                self._follow()
            except ForbiddenError as error:
                self.failure = error
            except Error as error:
                self.trouble = str(error)
                self.stopped.wait(_INTERVAL)
            except Exception as error:
                self.failure = error

    def _follow(self) -> None:
        with connect(patience=_PATIENCE) as daemon:
            monitor = Monitor(daemon)
            while not self.stopped.is_set():
                self.snapshot, self.trouble = monitor.look(), ""
                self.stopped.wait(_INTERVAL)


def show(console: Console) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Spelling a character out would widen its line.
    for number in signal.SIGTERM, signal.SIGQUIT:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    suspended = threading.Event()
    signal.signal(signal.SIGTSTP, lambda *_: suspended.set())
    watcher = _Watcher()
    watcher.start()
    try:
        with suppress(KeyboardInterrupt):
            while _draw(console, watcher, suspended):
                os.kill(os.getpid(), signal.SIGSTOP)
                suspended.clear()
    finally:
        watcher.stopped.set()
        watcher.join(_TICK * 3)


def _draw(console: Console, watcher: _Watcher, suspended: threading.Event) -> bool:
    """Returns False to quit, and True to be suspended. The terminal is then as it was."""
    drawn, scroll, page = None, 0, 0
    with _keyboard() as keyboards, console.screen() as screen:
        while not suspended.is_set():
            if watcher.failure:
                raise watcher.failure
            scene = watcher.snapshot, watcher.trouble, *console.size
            if (scene, scroll) != drawn:
                lines, scroll, page = frame.live(*scene, scroll)
                screen.update(Group(*lines))
                drawn = scene, scroll
            for keyboard in select.select(keyboards, [], [], _TICK)[0]:
                for sequence, character in _KEY.findall(os.read(keyboard, 1024) or b"q"):
                    if character in _QUIT:
                        return False
                    rows, pages = _SEQUENCES.get(sequence) or _CHARACTERS.get(character, (0, 0))
                    scroll += rows + pages * page
    return True


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptor, if any, that gives each key as it is pressed."""
    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        yield [0]
    finally:
        with suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
