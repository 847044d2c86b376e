"""Adds up an agent's events for the report."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ebpf_agent.explain.processes import Process, Tree
from ebpf_agent.explain.wording import (
    OPERATIONS,
    Event,
    is_refusal,
    is_violation,
    outcome,
    shorten,
    subject,
)

_ROOM = 4096  # characters of one command line


class Row(NamedTuple):
    """An event as the page lists it."""

    id: int
    time: float  # seconds since 1970
    agent: str
    pid: int
    op: str
    subject: str
    outcome: str
    tone: str  # refused, flagged, or nothing
    note: str
    times: int


@dataclass(slots=True)
class Tally:
    """What was done to one thing."""

    ops: Counter[str] = field(default_factory=Counter)
    refused: int = 0
    flagged: int = 0

    def add(self, row: Row) -> None:
        self.ops[row.op] += row.times
        self.refused += row.times * (row.tone == "refused")
        self.flagged += row.times * (row.tone == "flagged")


@dataclass(slots=True)
class Attempt:
    """One operation that broke a rule, however often it was tried."""

    row: Row
    process: Process | None
    times: int = 0


@dataclass(slots=True)
class Breach:
    """The violations of one rule that had one outcome."""

    event: Event
    tone: str
    attempts: dict[tuple[str, str, str], Attempt] = field(default_factory=dict)
    times: int = 0


@dataclass(slots=True)
class Run:
    """An instance."""

    event: Event  # its first
    tally: Tally = field(default_factory=Tally)


class Summary:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.runs: dict[str, Run] = {}
        self.tree = Tree()
        self.breaches: dict[tuple[object, ...], Breach] = {}
        self.total = Tally()
        self.files = defaultdict[str, Tally](Tally)
        self.peers = defaultdict[str, Tally](Tally)
        self.offenders = defaultdict[Process, Tally](Tally)
        self.lost = 0

    def add(self, event: Event) -> None:
        row = _row(event)
        self.rows.append(row)
        if not (run := self.runs.get(event["instance"])):
            run = self.runs[event["instance"]] = Run(event)
        process = self.tree.add(event)
        if row.op not in OPERATIONS:
            return
        self.total.add(row)
        run.tally.add(row)
        if row.op in ("read", "write"):
            self.files[row.subject].add(row)
        elif row.op in ("connect", "listen"):
            self.peers[row.subject].add(row)
        if row.tone:
            self._add_violation(event, row, process)

    def _add_violation(self, event: Event, row: Row, process: Process | None) -> None:
        key = event["rule"], event.get("source"), row.outcome, event["reason"]
        breach = self.breaches.setdefault(key, Breach(event, row.tone))
        breach.times += row.times
        attempt = breach.attempts.setdefault(
            (row.agent, row.op, row.subject), Attempt(row, process)
        )
        attempt.times += row.times
        if process:
            self.offenders[process].add(row)


def _row(event: Event) -> Row:
    tone = "refused" if is_refusal(event) else "flagged" if is_violation(event) else ""
    is_operation = event["op"] in OPERATIONS
    return Row(
        id=event["id"],
        time=datetime.fromisoformat(event["time"]).timestamp(),
        agent=event["agent"],
        pid=event["pid"],
        op=event["op"],
        subject=shorten(subject(event), _ROOM),
        outcome=outcome(event) if is_operation else event.get("state", ""),
        tone=tone,
        note=event["rule"] if is_operation else event.get("mark") or event["reason"],
        times=event["count"],
    )
