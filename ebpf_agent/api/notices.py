"""Tells a `run` of its agent's refusals, and of its waits for a person."""

import asyncio
import socket
from dataclasses import dataclass, replace
from typing import cast

from ebpf_agent.api import feed
from ebpf_agent.api.backend import Backend
from ebpf_agent.api.lines import send, send_lines
from ebpf_agent.api.scope import Scope, latest

_QUERIES_A_SECOND = 200  # for all the watchers together


@dataclass(frozen=True)
class Watch:
    agent: str  # an instance
    stream: str  # names the file that the notices are printed to
    after: int | None = None  # None for a new instance, whose events have just begun
    follow: bool = True


_watches: list[Watch] = []


async def send_notices(
    backend: Backend, scope: Scope, request: Watch, connection: socket.socket
) -> None:
    """The first line says where the events begin, or is null if an outer `run` prints them."""
    wanted, after = await scope.narrowed(request.agent), request.after
    if after is None:
        if _is_printed_above(backend, scope.inside, request.stream):
            await send(connection, {"after": None})
            return
        start = await latest(backend, replace(wanted, ops=["start"]))
        after = start["id"] if start and start["instance"] == request.agent else 0
    _watches.append(request)
    try:
        await send(connection, {"after": after})
        paced = cast(Backend, _Paced(backend))
        async for lines in feed.batches(paced, wanted, after, request.follow):
            scope.confirm()
            # The last line goes in any case, and tells the client where to resume.
            await send_lines(connection, [*filter(_may_matter, lines[:-1]), lines[-1]])
    finally:
        _watches.remove(request)


def _may_matter(line: bytes) -> bool:
    return b'"verdict":"allow"' not in line or b'"op":"approval"' in line


def _is_printed_above(backend: Backend, instance: str | None, stream: str) -> bool:
    printed = {each.agent for each in _watches if each.stream == stream}
    if not (instance and printed):
        return False
    parents = {each.instance: each.parent_instance for each in backend.agents(None)}
    while instance and instance not in printed:
        instance = parents.get(instance)
    return instance is not None


class _Paced:
    """A backend that tells of appends less often, the more watchers each would wake."""

    def __init__(self, backend: Backend) -> None:
        self.store, self.flush, self._stored = backend.store, backend.flush, backend.stored

    async def stored(self) -> None:
        await self._stored()
        await asyncio.sleep(len(_watches) / _QUERIES_A_SECOND)
