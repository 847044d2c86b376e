"""Sends all the events of one agent, for a report."""

import json
import socket
from dataclasses import dataclass

from ebpf_agent.api import feed
from ebpf_agent.api.backend import Backend
from ebpf_agent.api.lines import send_lines
from ebpf_agent.api.scope import Scope, unknown
from ebpf_agent.audit.store import Filter


@dataclass(frozen=True)
class History:
    agent: str


async def send_history(
    backend: Backend, scope: Scope, request: History, connection: socket.socket
) -> dict[str, int]:
    """Returns how many events the whole host lost in that time, since any may be this agent's."""
    wanted = await scope.narrowed(request.agent)
    first = last = None
    async for lines in feed.batches(backend, wanted, 0, follow=False):
        scope.confirm()
        first, last = first or json.loads(lines[0]), json.loads(lines[-1])
        await send_lines(connection, lines)
    if not first or not last or not request.agent:
        raise unknown(request.agent)
    lost = 0
    async for lines in feed.batches(backend, Filter(ops=["gap"]), first["id"], follow=False):
        for gap in map(json.loads, lines):
            if last["op"] != "end" or gap["id"] < last["id"]:
                lost += gap["count"]
    return {"lost": lost}
