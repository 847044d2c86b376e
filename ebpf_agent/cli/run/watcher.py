"""The part of `run` that prints its agent's refusals, from beside the supervisor."""

import socket
import threading
import time
from contextlib import suppress

from ebpf_agent.api.dial import UnavailableError
from ebpf_agent.api.enrol_client import watch
from ebpf_agent.cli.run.stderr import SharedStderr
from ebpf_agent.errors import Error
from ebpf_agent.explain.notices import Notices

_PATIENCE = 3  # seconds for which a stalled daemon may hold up the command's start, or our exit
_RETRY = 0.2  # seconds


class Watcher:
    """Made before the fork. The child calls `introduce`, and the parent `start` and `finish`."""

    def __init__(self, stderr: SharedStderr, quiet: bool) -> None:
        self.instance = ""  # stays so if the child could not enrol
        self._stderr = stderr
        self._quiet = quiet or not stderr.is_open
        self._ours, self._childs = socket.socketpair()
        self._introduced = threading.Event()
        self._lock = threading.Lock()
        self._notices: Notices | None = None
        self._after: int | None = None

    def introduce(self, instance: str) -> None:
        """Returns once the parent watches, so that no outer `run` prints in its place."""
        self._ours.close()
        self._childs.settimeout(_PATIENCE)
        with self._childs, suppress(OSError):
            self._childs.send(instance.encode())
            self._childs.recv(1)

    def start(self) -> None:
        """Call it with all signals blocked, so that the thread takes none."""
        self._childs.close()
        try:
            threading.Thread(target=self._follow, daemon=True).start()
        except RuntimeError:  # The limit on processes is reached.
            self._quiet = True
            self._follow()

    def finish(self) -> None:
        """Prints what the daemon had yet to send when the command ended."""
        self._introduced.wait()
        last = threading.Thread(target=self._catch_up, daemon=True)
        with suppress(RuntimeError):
            last.start()
            last.join(_PATIENCE)

    def _follow(self) -> None:
        with self._ours:
            with suppress(OSError):
                self.instance = self._ours.recv(256).decode()
            if self.instance and not self._quiet:
                self._notices = Notices(self.instance)
            self._introduced.set()
            while self._notices:
                try:
                    self._listen(follow=True)
                except UnavailableError:
                    self._ours.close()
                    time.sleep(_RETRY)
                except Error:
                    return

    def _catch_up(self) -> None:
        if self._notices:
            with suppress(Error):
                self._listen(follow=False)
        with self._lock:
            notices, self._notices = self._notices, None
            for line in notices.closing() if notices else ():
                self._stderr.say(line)

    def _listen(self, follow: bool) -> None:
        for reply in watch(self.instance, self._after, follow):
            with self._lock:  # Both threads may be sent the same events.
                if not self._notices:
                    return
                if "op" in reply:
                    if reply["id"] > (self._after or 0):
                        self._after = reply["id"]
                        if line := self._notices.line(reply, time.monotonic()):
                            self._stderr.say(line)
                elif "after" in reply:
                    self._ours.close()
                    self._after = max(self._after or 0, reply["after"])
