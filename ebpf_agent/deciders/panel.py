"""The deciders of whichever policy is in force."""

import asyncio
from collections.abc import Awaitable, Mapping

from ebpf_agent.deciders.pool import Deciders, Surroundings
from ebpf_agent.deciders.question import Answer, Question
from ebpf_agent.policy.decider_schema import Decider


class Panel:
    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._deciders = Deciders({}, surroundings)
        self._closing: set[asyncio.Task[None]] = set()

    def ask(self, name: str, question: Question) -> Awaitable[Answer]:
        """Goes to the deciders that are seated now, even if it is awaited later."""
        return self._deciders.ask(name, question)

    async def prepare(self, configs: Mapping[str, Decider]) -> Deciders:
        """They must be seated or dismissed."""
        deciders = Deciders(configs, self._surroundings)
        await deciders.prepare()
        return deciders

    def seat(self, deciders: Deciders) -> None:
        self.dismiss(self._deciders)
        self._deciders = deciders

    def dismiss(self, deciders: Deciders) -> None:
        task = asyncio.create_task(deciders.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        await asyncio.gather(self._deciders.close(), *self._closing)
