"""Which part of the log a caller may ask about."""

import asyncio
import json
from dataclasses import replace

from ebpf_agent.api import feed, peers
from ebpf_agent.api.backend import Backend, Caller
from ebpf_agent.audit.store import Filter
from ebpf_agent.errors import ForbiddenError, NotFoundError
from ebpf_agent.explain.wording import Event


class Scope:
    """An agent sees its own instance and sub-agents, a user what they started, and root all."""

    def __init__(self, backend: Backend, caller: Caller) -> None:
        self._backend, self._caller = backend, caller
        self.inside = self._inside()

    def _inside(self) -> str | None:
        agent = self._backend.agent_of(self._caller)
        # Checked last: an agent that exits stops looking like one, and its child has the socket.
        if peers.has_exited(self._caller):
            raise ForbiddenError("the process that connected has exited; connect again")
        return agent.instance if agent else None

    def confirm(self) -> None:
        """For a long answer, during which the caller may be registered."""
        if self._inside() != self.inside:
            raise ForbiddenError("the caller has become part of another agent; ask again")

    async def narrowed(self, name: str | None) -> Filter:
        """To an ID or an instance, if one is given. Others' agents seem not to exist."""
        self._backend.flush()
        if not self.inside:
            return Filter(owner=self._caller.uid or None, agent=name)
        own = Filter(agent=self.inside)
        if name in (None, self.inside):
            return own
        # An ID may have instances in other trees, so here it means its latest in this one.
        found = None
        async for lines in feed.batches(self._backend, replace(own, ops=["start"]), 0, False):
            for start in map(json.loads, lines):
                if name in (start["agent"], start["instance"]):
                    found = start["instance"]
        if not found:
            raise unknown(name)
        return Filter(agent=found)


def unknown(name: str | None) -> NotFoundError:
    return NotFoundError(f"the log has no agent of yours called {name!r}")


async def latest(backend: Backend, wanted: Filter) -> Event | None:
    lines = await asyncio.to_thread(backend.store.latest, wanted, 1)
    return json.loads(lines[0]) if lines else None
