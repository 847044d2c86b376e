"""Keeps the running gateways in step with the policy."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack

from ebpf_agent.assembly.door import Door
from ebpf_agent.assembly.gateway import Gateway, Host
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.errors import InputError
from ebpf_agent.policy.decider_schema import Decider


class Gateways:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._wanted: dict[str, Gateway] = {}
        self._doors: dict[str, Door] = {}
        self._changed = asyncio.Event()

    def configure(self, configs: Mapping[str, Decider]) -> None:
        """Changes nothing if it raises."""
        relays = [config.relay for config in configs.values() if config.relay]
        for relay in relays:
            if relays.count(relay) > 1 or any(relay == each.address for each in configs.values()):
                raise InputError(f"the relay at {relay} needs an address of its own")
        wanted, doors = {}, {}
        with ExitStack() as undo:
            for relay in set(relays) - self._doors.keys():
                doors[relay] = Door(relay)
                undo.callback(doors[relay].close)
            for name, config in configs.items():
                kept = self._wanted.get(name)
                same = kept and kept.serves(config)
                wanted[name] = kept if kept and same else Gateway(name, config, self._host)
            undo.pop_all()
        for gateway in set(self._wanted.values()) - set(wanted.values()):
            gateway.dismiss_questions()
        for name, gateway in wanted.items():
            gateway.config = configs[name]
        self._wanted, self._doors = wanted, self._doors | doors
        self._changed.set()

    async def ask(self, name: str, question: Question) -> Answer:
        if not (gateway := self._wanted.get(name)):
            raise DeciderError("it is not in the present policy")
        return await gateway.ask(question)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                try:
                    await self._follow_policy(tasks)
                finally:
                    self.configure({})
        finally:
            self._close_spare_doors()
            await self._host.orders.finish()

    async def _follow_policy(self, tasks: asyncio.TaskGroup) -> None:
        running: dict[Gateway, asyncio.Task[None]] = {}
        while await self._changed.wait():
            self._changed.clear()
            # The old must deregister, and leave the door, before the new can start.
            while gone := running.keys() - self._wanted.values():
                (task := running.pop(gone.pop())).cancel()
                await asyncio.wait([task])
            self._close_spare_doors()
            for gateway in set(self._wanted.values()) - running.keys():
                door = self._doors.get(gateway.config.relay or "")
                running[gateway] = tasks.create_task(gateway.run(door))

    def _close_spare_doors(self) -> None:
        for relay in self._doors.keys() - {each.config.relay for each in self._wanted.values()}:
            self._doors.pop(relay).close()
