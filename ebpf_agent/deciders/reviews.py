"""`review`: the operation has gone ahead, so ask its decider and act on a no."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from ebpf_agent.abi import Action
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.records import Record
from ebpf_agent.deciders.asking import TOO_LONG, credit, question_about, reason_for_no
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.policy.model import RuleInfo


class Reviews:
    def __init__(self, registry: Registry, append: Callable[[list[Event]], object]) -> None:
        self._registry, self._append = registry, append
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(
        self,
        record: Record,
        marks: Sequence[str],
        ask: Callable[[str, Question], Awaitable[Answer]],
    ) -> None:
        if record.instance and record.rule:
            record.event.decider = record.rule.decider
            question = question_about(record.event, record.instance, record.rule, marks)
            answer = ask(record.rule.decider or "", question)
            unredacted = replace(record.event)
            task = asyncio.create_task(
                self._review(answer, unredacted, record.instance, record.birth, record.rule)
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)

    async def _review(
        self, asked: Awaitable[Answer], event: Event, instance: Instance, birth: int, rule: RuleInfo
    ) -> None:
        verdict = "flag"
        try:
            answer = await asked
        except DeciderError as error:
            reason = str(error)
        else:
            if answer.allowed and not event.truncated:
                return
            reason, event.more = reason_for_no(answer, rule), credit(answer)
            if answer.allowed:
                reason = TOO_LONG
            elif self._punish(rule.on_deny, instance, event.pid, birth):
                verdict = "kill"
            elif rule.on_deny != Action.FLAG:
                reason += " The offender had already exited."
        self._append([replace(event, time=time.time_ns(), verdict=verdict, reason=reason)])

    def _punish(self, action: Action, instance: Instance, pid: int, birth: int) -> bool:
        if action == Action.KILL_AGENT:
            return bool(self._registry.strike([instance.number]))
        return action == Action.KILL and self._registry.kill_process(pid, birth)
