"""Tells a `run` of its agent's refusals, and of its waits for a person.

Where `run`s nest, each line goes to one. A refusal goes to the nearest, whose caller can change
course, and a wait to the outermost, which is where the person is.
"""

import asyncio
import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ebpf_agent.api import feed
from ebpf_agent.api.backend import Backend
from ebpf_agent.api.lines import send, send_lines
from ebpf_agent.api.scope import Scope, latest, unknown
from ebpf_agent.explain.wording import Event, is_wait

_QUERIES_A_SECOND = 200  # for all the watchers together
_REMEMBERED = 4096  # printers
_REGROUPING = 0.5  # seconds in which every `run` finds a restarted daemon


@dataclass(frozen=True)
class Watch:
    agent: str  # an instance
    after: int | None = None  # None for a new instance, whose events have just begun
    follow: bool = True


@dataclass
class _Printer:
    """A `run`. It is remembered after it has gone, since an outer one may lag behind it."""

    instance: str
    id: str | None
    ancestors: list[str]
    connections: int = 0
    sent: int = 0  # the id of the last event

    def prints(self, event: Event) -> bool:
        is_inside = event["instance"] == self.instance or self.id in event["lineage"][:-1]
        return is_inside and (self.connections > 0 or event["id"] <= self.sent)


_printers: dict[str, _Printer] = {}


async def send_notices(
    backend: Backend, scope: Scope, request: Watch, connection: socket.socket
) -> None:
    """Sends events, and between them {"after": id}, from which to resume."""
    wanted = await scope.narrowed(request.agent)
    if not (last := await latest(backend, wanted)):
        raise unknown(request.agent)
    after = request.after
    if after is None:
        after = last["id"] if (last["op"], last["instance"]) == ("start", request.agent) else 0
    printer = _printer(backend, request.agent, scope.inside)
    printer.connections += 1
    try:
        await send(connection, {"after": after})
        if request.follow and request.after:
            await asyncio.sleep(_REGROUPING)
        paced = cast(Backend, _Paced(backend))
        async for lines in feed.batches(paced, wanted, after, request.follow):
            scope.confirm()
            after = json.loads(lines[-1])["id"]
            await send_lines(connection, [*_share(printer, lines), b'{"after":%d}' % after])
            printer.sent = max(printer.sent, after)
    finally:
        printer.connections -= 1


def _printer(backend: Backend, instance: str, inside: str | None) -> _Printer:
    if instance not in _printers:
        if len(_printers) >= _REMEMBERED:
            _printers.pop(next((k for k, p in _printers.items() if not p.connections), ""), None)
        agents = {each.instance: each for each in backend.agents(None)} if inside else {}
        ancestors = []
        while inside in agents:
            ancestors.append(inside)
            inside = agents[inside].parent_instance
        own = agents.get(instance)
        _printers[instance] = _Printer(instance, own.id if own else None, ancestors)
    return _printers[instance]


def _share(printer: _Printer, lines: Sequence[bytes]) -> list[bytes]:
    """Of the lines that may be notices, those that no other `run` prints."""
    lines = [each for each in lines if b'"verdict":"allow"' not in each or b'"approval"' in each]
    if not lines:
        return []
    outer = [_printers[name] for name in printer.ancestors if name in _printers]
    inner = [each for each in _printers.values() if printer.instance in each.ancestors]

    def is_ours(event: Event) -> bool:
        if is_wait(event):
            return not any(each.connections for each in outer)
        return event["instance"] == printer.instance or not any(p.prints(event) for p in inner)

    return [line for line in lines if not (outer or inner) or is_ours(json.loads(line))]


class _Paced:
    """A backend that tells of appends less often, the more watchers each would wake."""

    def __init__(self, backend: Backend) -> None:
        self.store, self.flush, self._stored = backend.store, backend.flush, backend.stored

    async def stored(self) -> None:
        await self._stored()
        watchers = sum(each.connections for each in _printers.values())
        await asyncio.sleep(watchers / _QUERIES_A_SECOND)
