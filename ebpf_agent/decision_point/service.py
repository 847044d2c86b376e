"""What gRPC and HTTP share: the policy in force, who may ask, and the record of the answers."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.decision_point.credentials import Tokens
from ebpf_agent.decision_point.decision_log import DecisionLog
from ebpf_agent.decision_point.files import Loaded
from ebpf_agent.decision_point.query import Decision, Query, Record
from ebpf_agent.errors import InputError

POLL = 0.5  # seconds between looks at the files
_TURN = 0.002  # seconds for which a batch may keep other callers waiting


class DecisionPoint:
    def __init__(
        self,
        policy: Loaded[CedarPolicy],
        tokens: Loaded[Tokens] | None = None,
        tls: Loaded[ssl.SSLContext] | None = None,
        log: DecisionLog | None = None,
    ) -> None:
        self.policy, self.tokens, self.tls, self._log = policy, tokens, tls, log
        self._sources: list[Loaded[Any]] = [source for source in (policy, tokens, tls) if source]
        self.metrics = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "ebpf_agent_pdp", "registry": self.metrics}
        self._decisions = Counter("decisions", "Questions by result.", ["result"], **ours)
        self._refused = Counter("unauthenticated", "Calls without a valid token.", **ours)
        buckets = 0.0001, 0.00025, 0.0005, 0.001, 0.005, 0.025, 0.1, 1
        self._seconds = Histogram("decision_seconds", "Time to decide.", buckets=buckets, **ours)
        stale = Gauge("stale", "1 while a bad file keeps an older one in force.", **ours)
        stale.set_function(lambda: any(source.stale for source in self._sources))

    @property
    def ready(self) -> bool:
        if self._log and self._log.failing:
            return self._log.recovered()
        return True

    def admits(self, authorization: str) -> bool:
        if self.tokens and not self.tokens.value.accept(authorization):
            self._refused.inc()
            return False
        return True

    async def decide(
        self, queries: Iterable[Query | InputError], call: Record, stop_at: bool | None = None
    ) -> list[Decision | InputError]:
        """Answers in order from one policy, until an answer is `stop_at`. A fault counts as a no.

        Raises `Error` if the answers can't be logged.
        """
        policy = self.policy.value
        outcomes: list[Decision | InputError] = []
        records = []
        turn_ends = time.perf_counter() + _TURN
        for query in queries:
            if time.perf_counter() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.perf_counter() + _TURN
            outcome = query if isinstance(query, InputError) else self._try(policy, query)
            outcomes.append(outcome)
            result = _result(outcome)
            self._decisions.labels(result).inc()
            if self._log:
                record = {"result": result, **_describe(query, outcome), "digest": policy.digest}
                records.append(self._log.line(record | call))
            if (result == "allow") is stop_at:
                break
        if self._log:
            self._log.write(b"".join(records))
        return outcomes

    def _try(self, policy: CedarPolicy, query: Query) -> Decision | InputError:
        with self._seconds.time():
            try:
                return policy.decide(query)
            except InputError as error:
                return error

    async def follow_files(self, hangup: asyncio.Event, report: Callable[[str], None]) -> None:
        """Reloads what has changed, and everything when `hangup` is set."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(hangup.wait(), POLL)
            forced = hangup.is_set()
            hangup.clear()
            for source in self._sources:
                if source.changed() or forced:
                    names = ", ".join(map(str, source.paths))
                    try:
                        await source.reload()
                    except InputError as error:
                        report(f"Kept the last good {names}: {error}")
                    else:
                        report(f"Reloaded {names}")


def _result(outcome: Decision | InputError) -> str:
    if isinstance(outcome, InputError):
        return "invalid"
    return "error" if outcome.failed else "allow" if outcome.allowed else "deny"


def _describe(query: Query | InputError, outcome: Decision | InputError) -> Record:
    record: Record = {}
    if isinstance(query, Query):
        record["action"] = query.action.name or query.action.id
        record["subject"] = msgspec.structs.asdict(query.subject)
        record["resource"] = msgspec.structs.asdict(query.resource)
        record["action_properties"] = query.action.properties
        record["context"] = query.context
    if isinstance(outcome, InputError):
        return record  # Cedar's message may quote a secret without the name that gives it away
    return record | {"reason": outcome.reason, "policies": outcome.policies}
