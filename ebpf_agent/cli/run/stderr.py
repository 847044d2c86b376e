"""Writes to a standard error that belongs to another program, whatever state that is in."""

import os
import select
import termios
from contextlib import suppress

from ebpf_agent.text import printable

_FD = 2
_PATIENCE = 0.5  # seconds


class SharedStderr:
    """Make it before opening anything: if the descriptor is closed, the next file takes it."""

    def __init__(self) -> None:
        self.is_open = False
        self._patience = _PATIENCE
        with suppress(OSError):
            os.fstat(_FD)
            self.is_open = True

    def say(self, message: str) -> None:
        """Drops the line if there is no room for it."""
        if not self.is_open:
            return
        with suppress(OSError, termios.error):
            is_raw = os.isatty(_FD) and not termios.tcgetattr(_FD)[1] & termios.OPOST
            # A pipe that has room takes this much whole, so it can't mix with the command's output.
            line = f"ebpf-agent: {printable(message)}".encode()[: select.PIPE_BUF - 2]
            line = line.decode(errors="ignore").encode() + (b"\r\n" if is_raw else b"\n")
            if select.select([], [_FD], [], self._patience)[1]:
                self._patience = _PATIENCE
                os.write(_FD, line)
            else:
                self._patience = 0
