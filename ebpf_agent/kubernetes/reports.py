"""Shows violations as Kubernetes Events on their pods. Only the audit log has every one."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ebpf_agent.agents.places import Place
from ebpf_agent.audit.event import Event, moment_of
from ebpf_agent.kubernetes.api import Api, ApiError

BURST = 10  # Events for one pod, which then gets one more for each interval
INTERVAL = 60  # seconds

_PAUSE = 0.5  # between any two of the node's
_RETRY = 5
_MAX_WAITING = 256
_MAX_PODS = 1024
_MAX_PART = 300  # characters of a target or a reason
_REASONS = {"flag": "AgentFlagged", "deny": "AgentDenied", "kill": "AgentKilled"}
_OTHER_REASONS = {"discovery": "AgentDiscovered", "gap": "AgentUngoverned"}

log = logging.getLogger(__name__)


@dataclass
class _Allowance:
    left: float
    time: float
    passed_over: int = 0


class Reports:
    def __init__(self) -> None:
        self._allowances: OrderedDict[str, _Allowance] = OrderedDict()
        self._waiting: asyncio.Queue[dict[str, Any]] = asyncio.Queue(_MAX_WAITING)

    def hear(self, events: Iterable[Event]) -> None:
        now = time.monotonic()
        for event in events:
            if event.verdict != "allow" and (place := event.place) and place.pod and place.pod_uid:
                allowance = self._allowance(place.pod_uid, now)
                if allowance.left < 1 or self._waiting.full():
                    allowance.passed_over += event.count
                else:
                    self._waiting.put_nowait(_describe(event, place, allowance.passed_over))
                    allowance.left, allowance.passed_over = allowance.left - 1, 0

    def _allowance(self, uid: str, now: float) -> _Allowance:
        allowance = self._allowances.pop(uid, None) or _Allowance(BURST, now)
        allowance.left = min(BURST, allowance.left + (now - allowance.time) / INTERVAL)
        allowance.time = now
        self._allowances[uid] = allowance
        if len(self._allowances) > _MAX_PODS:
            self._allowances.popitem(last=False)
        return allowance

    async def run(self, api: Api) -> None:
        complaint = ""
        while True:
            body = await self._waiting.get()
            while True:
                try:
                    await api.create(
                        f"/api/v1/namespaces/{body['metadata']['namespace']}/events", body
                    )
                    break
                except ApiError as error:
                    if str(error) != complaint:
                        log.warning("can't create a Kubernetes Event: %s", complaint := str(error))
                    if not error.may_pass:
                        break
                    await asyncio.sleep(_RETRY)
            await asyncio.sleep(_PAUSE)


def _describe(event: Event, place: Place, passed_over: int) -> dict[str, Any]:
    verdict = event.verdict if event.enforced else f"{event.verdict}, only observed"
    rule = f" by rule {event.rule}" if event.rule else ""
    target = "" if event.target == event.agent else _printable(event.target)
    act = " ".join(filter(None, (event.agent, event.op, target)))
    message = f"{act}: {verdict}{rule}. {_printable(event.reason)}".rstrip()
    message += f" (event {event.id} on {event.node}"
    message += f"; {passed_over} earlier ones are only in its log)" if passed_over else ")"
    when = f"{moment_of(event.time // 1000):%Y-%m-%dT%H:%M:%SZ}"
    return {
        "metadata": {"generateName": f"{place.pod_uid}-", "namespace": place.namespace},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": place.namespace,
            "name": place.pod,
            "uid": place.pod_uid,
            "fieldPath": f"spec.containers{{{place.container}}}" if place.container else "",
        },
        "type": "Warning",
        "reason": _OTHER_REASONS.get(event.op)
        or _REASONS[event.verdict if event.enforced else "flag"],
        "message": message,
        "source": {"component": "ebpf-agent", "host": event.node},
        "firstTimestamp": when,
        "lastTimestamp": when,
        "count": event.count,
    }


def _printable(text: str) -> str:
    shown = "".join(
        each if each.isprintable() else ascii(each)[1:-1] for each in text[: _MAX_PART + 1]
    )
    return shown if len(shown) <= _MAX_PART else f"{shown[:_MAX_PART]}..."
