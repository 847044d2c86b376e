"""Gathers what `top` shows, at a cost that a flood or a crowd of agents hardly raises."""

import json
import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import msgspec

from ebpf_agent.api.approvals_client import ApprovalsClient
from ebpf_agent.api.backend import AgentInfo, Status
from ebpf_agent.api.client import Client
from ebpf_agent.deciders.approvals_view import Approval
from ebpf_agent.explain.wording import VIOLATIONS

SAMPLE = 2000  # events read for the rates at one look; the rest are estimated from them
_RATE_WINDOW = 5  # seconds
_HISTORY = 240  # looks
_LOOK_BACK = 3600  # seconds of violations at the start
_LATENESS = 10  # seconds by which an event's time may lag behind its place in the log
_READING_TIME = 0.2  # seconds for violations at one look
_LISTING_SHARE = 0.03  # of the time, at most, goes on listing agents
_KEPT_AGENTS, _KEPT_EACH = 200, 50  # latest offenders, and different violations of each


class Line(msgspec.Struct, gc=False):
    """What `top` needs of an event."""

    id: int
    time: str
    agent: str
    instance: str
    op: str
    target: str
    verdict: str
    enforced: bool
    rule: str
    reason: str
    count: int
    args: Sequence[str] = ()
    host: str | None = None

    @property
    def moment(self) -> datetime:
        return datetime.fromisoformat(self.time)


@dataclass(frozen=True)
class Rates:
    """Events a second."""

    by_instance: Mapping[str, float]
    by_op: Mapping[str, float]
    violations: float
    history: Sequence[float]  # of the total, oldest first
    estimated: bool


@dataclass(frozen=True)
class Snapshot:
    status: Status
    agents: Sequence[AgentInfo]
    approvals: Sequence[Approval]
    rates: Rates
    violations: Sequence[Sequence[Line]]  # each agent's, newest first
    violation_counts: Mapping[str, int]  # by instance


class Monitor:
    """Serves one connection, since the next daemon may have another log."""

    def __init__(self, daemon: Client) -> None:
        self._daemon, self._people = daemon, ApprovalsClient(daemon.channel)
        self._activity, self._violations = _Activity(daemon), _Violations(daemon)
        self._agents: Sequence[AgentInfo] = ()
        self._next_listing = 0.0

    def look(self, patient: bool = False) -> Snapshot:
        """Unless it is patient, it leaves a long backlog of violations to later looks."""
        status = self._daemon.status()
        if (started := time.monotonic()) >= self._next_listing:
            self._agents = self._daemon.agents()
            self._next_listing = started + (time.monotonic() - started) / _LISTING_SHARE
        rates = self._activity.read(status.events)
        self._violations.read(self._activity.after, math.inf if patient else _READING_TIME)
        return Snapshot(
            status,
            self._agents,
            self._people.approvals(brief=True),
            rates,
            self._violations.latest(),
            self._violations.counts.copy(),
        )


class _Interval(NamedTuple):
    seconds: float
    counts: Counter[tuple[str, str, bool]]  # by instance, op, and whether it is a violation
    scale: float  # events for each one counted


class _Activity:
    def __init__(self, daemon: Client) -> None:
        self._daemon = daemon
        self.after = 0
        self._looked = self._since = time.time_ns() - _RATE_WINDOW * 10**9
        self._stored: int | None = None
        self._intervals: deque[_Interval] = deque(maxlen=_RATE_WINDOW)
        self._history: deque[float] = deque(maxlen=_HISTORY)

    def read(self, stored: int) -> Rates:
        now, sample = time.time_ns(), list[Line]()
        for batch in self._daemon.events(after=self.after, since=self._since):
            sample += _decode(batch)
            if len(sample) >= SAMPLE:
                break
        seconds = max((now - self._looked) / 1e9, 0.1)
        flooded = len(sample) >= SAMPLE
        scale = self._scale(sample, seconds, stored) if flooded else 1
        counts = Counter[tuple[str, str, bool]]()
        for line in sample:
            counts[line.instance, line.op, line.verdict != "allow"] += line.count
        self._intervals.append(_Interval(seconds, counts, scale))
        self._history.append(counts.total() * scale / seconds)
        self.after = sample[-1].id if sample else self.after
        self._since = now if flooded else max(self._since, now - _LATENESS * 10**9)
        self._looked, self._stored = now, stored
        return self._rates()

    def _scale(self, sample: Sequence[Line], seconds: float, stored: int) -> float:
        """A burst inflates the first measure, and other users' events the second."""
        covered = (sample[-1].moment - sample[0].moment).total_seconds()
        by_time = seconds / max(covered, 1e-3)
        by_count = (stored - (self._stored or 0)) / len(sample)
        return max(1, min(by_time, by_count))

    def _rates(self) -> Rates:
        seconds = sum(interval.seconds for interval in self._intervals)
        by_instance: dict[str, float] = {}
        by_op: dict[str, float] = {}
        violations = 0.0
        for interval in self._intervals:
            for (instance, op, violated), count in interval.counts.items():
                rate = count * interval.scale / seconds
                by_instance[instance] = by_instance.get(instance, 0) + rate
                by_op[op] = by_op.get(op, 0) + rate
                violations += rate * violated
        estimated = any(interval.scale > 1 for interval in self._intervals)
        return Rates(by_instance, by_op, violations, tuple(self._history), estimated)


class _Violations:
    """Reads them all, and keeps each agent's apart, so that one's noise hides no other's."""

    def __init__(self, daemon: Client) -> None:
        self._daemon = daemon
        self._after, self._since = 0, time.time_ns() - _LOOK_BACK * 10**9
        self._kept: dict[str, dict[object, Line]] = {}  # both levels oldest first
        self.counts: Counter[str] = Counter()

    def read(self, known: int, seconds: float) -> None:
        """The log is known to reach the id `known`."""
        now, deadline = time.time_ns(), time.monotonic() + seconds
        wanted = {"after": self._after, "since": self._since, "verdicts": VIOLATIONS}
        for batch in self._daemon.events(**wanted):
            self._keep(_decode(batch))
            if time.monotonic() > deadline:
                return
        self._after, self._since = max(self._after, known), now - _LATENESS * 10**9

    def _keep(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._after = line.id
            self.counts[line.instance] += line.count
            kept = self._kept[line.agent] = self._kept.pop(line.agent, {})
            key = line.op, line.target, tuple(line.args), line.verdict, line.rule
            if earlier := kept.pop(key, None):
                line.count += earlier.count
            kept[key] = line
            if len(kept) > _KEPT_EACH:
                del kept[next(iter(kept))]
            if len(self._kept) > _KEPT_AGENTS:
                del self._kept[next(iter(self._kept))]

    def latest(self) -> list[list[Line]]:
        return [list(reversed(kept.values())) for kept in self._kept.values()]


_DECODER = msgspec.json.Decoder(list[Line])


def _decode(batch: Sequence[bytes]) -> list[Line]:
    text = b"[%b]" % b",".join(batch)
    try:
        return _DECODER.decode(text)
    except msgspec.DecodeError:  # It refuses the lone surrogates of names that are not UTF-8.
        names = Line.__struct_fields__
        return [Line(**{n: each[n] for n in names if n in each}) for each in json.loads(text)]
