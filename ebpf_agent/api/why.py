"""Answers `why`."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ebpf_agent.api import feed
from ebpf_agent.api.backend import Backend
from ebpf_agent.api.scope import Scope, latest, unknown
from ebpf_agent.audit.store import Filter
from ebpf_agent.errors import NotFoundError
from ebpf_agent.explain import exceptions
from ebpf_agent.explain.processes import Tree
from ebpf_agent.explain.wording import OPERATIONS, VIOLATIONS, Event, is_violation

_MAX_CALLERS = 32
_NOT_IN_FORCE = "The policy file is not the policy in force. Run `ebpf-agent policy reload` first."


@dataclass(frozen=True)
class Why:
    event: int | None = None
    agent: str | None = None


async def explain(backend: Backend, scope: Scope, request: Why) -> dict[str, object]:
    event = await _find(backend, await scope.narrowed(request.agent), request)
    tree, layers = await _history(backend, event)
    process = tree.add(event) if event["op"] in OPERATIONS else None
    commands = [each.command for each in process.ancestry()] if process else []
    answer: dict[str, object] = {
        "event": event,
        "command": commands[0] if commands else None,
        "started_by": commands[1 : 1 + _MAX_CALLERS],
        "exception": [],
        "no_exception": None,
    }
    if is_violation(event):
        try:
            exceptions.check_possible(event)
            layers = layers or _live_layers(backend, event)
            if not (in_force := await backend.policy_as_filed()):
                raise exceptions.NoExceptionError(_NOT_IN_FORCE)
            edits = await asyncio.to_thread(exceptions.edits, event, layers, *in_force)
            answer["exception"] = [edit._asdict() for edit in edits]
        except exceptions.NoExceptionError as error:
            answer["no_exception"] = str(error)
    scope.confirm()
    return answer


async def _find(backend: Backend, visible: Filter, request: Why) -> Event:
    if request.event is not None:
        if event := await latest(backend, replace(visible, id=request.event)):
            return event
        raise NotFoundError(f"the log has no event {request.event} of an agent of yours")
    if event := await latest(backend, replace(visible, ops=OPERATIONS, verdicts=VIOLATIONS)):
        return event
    if request.agent and not await latest(backend, visible):
        raise unknown(request.agent)
    raise NotFoundError(f"{request.agent or 'your agents'}: nothing has been refused or flagged")


async def _history(backend: Backend, event: Event) -> tuple[Tree, list[Any]]:
    """The instance's processes and layers, as they were just before the event."""
    tree, layers = Tree(), list[Any]()
    if not event["instance"]:
        return tree, layers

    def absorb(lines: Sequence[bytes]) -> bool:
        for earlier in map(json.loads, lines):
            if earlier["id"] >= event["id"]:
                return False
            if earlier["instance"] == event["instance"]:
                tree.add(earlier)
                layers[:] = earlier.get("layers", layers)
        return True

    wanted = Filter(agent=event["instance"], ops=["exec", "start", "bind"])
    async for lines in feed.batches(backend, wanted, 0, follow=False):
        if not await asyncio.to_thread(absorb, lines):
            break
    return tree, layers


def _live_layers(backend: Backend, event: Event) -> list[Any]:
    """For an instance that is older than all that the log has kept."""
    for agent in backend.agents(None):
        if agent.instance == event["instance"]:
            names = agent.profiles or [agent.profile]
            return [{"profile": name, "workspace": agent.workspace} for name in names]
    raise exceptions.NoExceptionError("The log no longer says which profiles bound this agent.")
