"""Merges the exports of many nodes."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from ebpf_agent.agents.discovery.findings import Finding, Heartbeat
from ebpf_agent.errors import InputError


class Fleet:
    def __init__(self) -> None:
        self._findings: dict[tuple[str, str], Finding] = {}
        self._heard: dict[str, datetime] = {}

    def read(self, name: str, lines: Iterable[str]) -> bool:
        """Takes what `inventory --json` or `events --json` printed. Returns whether that told
        anything of a node."""
        told = False
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    told |= self._add(json.loads(line))
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise InputError(
                    f"{name}:{number}: not a line of `inventory --json` or `events --json`: {cause}"
                ) from None
        return told

    def _add(self, record: dict[str, Any]) -> bool:
        if record["op"] == "heartbeat":
            beat = msgspec.convert(record, Heartbeat)
            self._hear(beat.node, _utc(beat.time))
        elif record["op"] == "discovery":
            if "first_seen" not in record:  # a record of the log
                time = record["time"]
                record |= {"id": record["agent"], "first_seen": time, "last_seen": time}
            new = msgspec.convert(record, Finding)
            new = replace(new, first_seen=_utc(new.first_seen), last_seen=_utc(new.last_seen))
            self._hear(new.node, new.last_seen)
            old = self._findings.get((new.node, new.instance), new)
            latest = max(new, old, key=lambda finding: (finding.last_seen, finding.rank))
            first_seen = min(new.first_seen, old.first_seen)
            self._findings[new.node, new.instance] = replace(latest, first_seen=first_seen)
        return record["op"] in ("heartbeat", "discovery")

    def _hear(self, node: str, time: datetime) -> None:
        self._heard[node] = max(time, self._heard.get(node, time))

    def findings(self, since: datetime) -> list[Finding]:
        found = (each for each in self._findings.values() if each.last_seen >= since)
        return sorted(found, key=lambda each: (each.node, each.first_seen))

    def heartbeats(self, now: datetime, patience: timedelta) -> list[Heartbeat]:
        """The last that was heard of each node."""
        heard = sorted(self._heard.items())
        return [Heartbeat(node, time, silent=now - time > patience) for node, time in heard]


def _utc(time: datetime) -> datetime:
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
