"""`review`: the operation has gone ahead, so ask its decider and act on a no."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from msgspec.structs import replace

from ebpf_agent.abi import Action
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.processes import user_name
from ebpf_agent.agents.registry import Registry
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.records import Record
from ebpf_agent.deciders.pool import Deciders, Surroundings
from ebpf_agent.deciders.question import DeciderError, Question
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.policy.model import RuleInfo


class Reviews:
    def __init__(
        self,
        registry: Registry,
        append: Callable[[list[Event]], object],
        surroundings: Surroundings,
    ) -> None:
        self._registry, self._append, self._surroundings = registry, append, surroundings
        self._deciders = Deciders({}, surroundings)
        self._tasks: set[asyncio.Task[None]] = set()

    def configure(self, deciders: Mapping[str, Decider]) -> None:
        """Questions that have been started go to the deciders that they were started with."""
        self._start(self._deciders.close())
        self._deciders = Deciders(deciders, self._surroundings)

    def submit(self, record: Record) -> None:
        if record.instance and record.rule:
            record.event.decider = record.rule.decider
            unredacted = replace(record.event)
            self._start(
                self._review(self._deciders, unredacted, record.instance, record.birth, record.rule)
            )

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        await self._deciders.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _review(
        self, deciders: Deciders, event: Event, instance: Instance, birth: int, rule: RuleInfo
    ) -> None:
        verdict = "flag"
        try:
            answer = await deciders.ask(rule.decider or "", _question(event, instance))
        except DeciderError as error:
            reason = str(error)
        else:
            if answer.allowed and not event.truncated:
                return
            reason = answer.reason or rule.reason or f"The decider {rule.decider} said no."
            if answer.allowed:
                reason = "The arguments were too long for the decider to see them all."
            elif self._punish(rule.on_deny, instance, event.pid, birth):
                verdict = "kill"
            elif rule.on_deny != Action.FLAG:
                reason += " The offender had already exited."
        self._append([replace(event, time=time.time_ns(), verdict=verdict, reason=reason)])

    def _punish(self, action: Action, instance: Instance, pid: int, birth: int) -> bool:
        if action == Action.KILL_AGENT:
            return bool(self._registry.strike([instance.number]))
        return action == Action.KILL and self._registry.kill_process(pid, birth)


def _question(event: Event, instance: Instance) -> Question:
    return Question(
        agent=instance.id,
        instance=instance.name,
        rule=event.rule,
        op=event.op,
        target=f"{event.host}:{event.target.rpartition(':')[2]}" if event.host else event.target,
        args=tuple(event.args or ()),
        cwd=event.cwd or "",
        program=event.program,
        user=user_name(event.uid),
        uid=event.uid,
        identity=instance.identity,
        lineage=instance.lineage,
        team=instance.team or "",
    )
