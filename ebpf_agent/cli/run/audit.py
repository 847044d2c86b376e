"""`run --report` and `--fail-on`: what happens once the command has ended."""

import signal
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ebpf_agent.api.dial import UnavailableError
from ebpf_agent.api.enrol_client import history
from ebpf_agent.cli import files
from ebpf_agent.cli.report import write_report
from ebpf_agent.cli.run.stderr import SharedStderr
from ebpf_agent.errors import Error
from ebpf_agent.explain.wording import VIOLATIONS, is_violation
from ebpf_agent.text import count

PATIENCE = 30  # seconds for a daemon that is restarting
_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Audit:
    def __init__(self, report: str | None, fail_on: str | None, stderr: SharedStderr) -> None:
        """Make it before the agent runs, while the links on the report's path are the user's."""
        self._path = None if report is None else files.destination(report)
        self._fail_on, self._stderr = fail_on, stderr
        self._verdicts = Counter[str]()
        self._lost = 0

    def passes(self, instance: str) -> bool:
        if not (self._path or self._fail_on):
            return True
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                self._read(instance)
                break
            except UnavailableError as error:
                # The supervisor has left all signals blocked.
                if time.monotonic() > deadline or signal.sigtimedwait(_ENDING, 0.2):
                    raise Error(f"the command ran, but its events can't be read: {error}") from None
        failing = VIOLATIONS[VIOLATIONS.index(self._fail_on) :] if self._fail_on else ()
        if found := sum(self._verdicts[verdict] for verdict in failing):
            self._stderr.say(f"--fail-on {self._fail_on}: {count(found, 'violation')}")
        if self._lost:
            loss = f"this host lost {count(self._lost, 'event')} during the run"
            if failing and not found:
                raise Error(f"{loss}, so --fail-on can't tell that there was no violation")
            self._stderr.say(loss)
        return not found

    def _read(self, instance: str) -> None:
        self._verdicts.clear()
        replies = self._counted(history(instance))
        if self._path:
            write_report(replies, self._path)
        else:
            for _ in replies:
                pass

    def _counted(self, replies: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for reply in replies:
            if "op" not in reply:
                self._lost = reply["done"]["lost"]
            elif is_violation(reply):
                self._verdicts[reply["verdict"]] += reply["count"]
            yield reply
