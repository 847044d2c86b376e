"""Freezes, thaws and kills at the gateway's word, and never lifts a freeze that a person made."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from ebpf_agent.agents.controls import Controls
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.assembly import files
from ebpf_agent.audit.store import Filter, Store
from ebpf_agent.errors import Error

_ROOT = 0

log = logging.getLogger(__name__)


class _Suspension(msgspec.Struct):
    causes: set[tuple[str, str]]  # DIDs, each with what gave the order
    since: int = 0  # nanoseconds since 1970, once it is carried out
    found_frozen: bool = False


class Orders:
    """Takes each order at once and carries it out in a task, which no agent can cancel."""

    def __init__(
        self,
        registry: Registry,
        controls: Controls,
        store: Store,
        note: Callable[..., None],
        file: Path,
    ) -> None:
        self._registry, self._controls, self._store, self._note = registry, controls, store, note
        self._file = file
        try:
            self._suspended = msgspec.json.decode(files.load(file), type=dict[str, _Suspension])
        except msgspec.DecodeError:  # none yet
            self._suspended = {}
        self._killed: set[int] = set()
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    def suspend(self, instance: Instance, did: str, source: str, reason: str) -> None:
        suspension = self._suspended.get(instance.name)
        if suspension and (did, source) in suspension.causes:
            return  # even if root has thawed it since
        if suspension and (not suspension.since or self._is_frozen(instance.number)):
            suspension.causes.add((did, source))
            self._save()
        else:
            suspension = self._suspended[instance.name] = _Suspension({(did, source)})
            self._start(instance, partial(self._begin, instance, suspension, did, reason))

    def resume(self, instance: Instance, did: str, source: str, reason: str) -> None:
        suspension = self._suspended.get(instance.name)
        if suspension and (did, source) in suspension.causes:
            suspension.causes.remove((did, source))
            if not suspension.causes:
                del self._suspended[instance.name]
                self._start(instance, partial(self._end, instance, suspension, did, reason))
            self._save()

    def kill(self, instance: Instance, did: str, reason: str) -> None:
        self._killed &= self._registry.instances.keys()
        if instance.number in self._registry.instances.keys() - self._killed:
            self._killed.add(instance.number)
            self._record("kill", instance, did, _sentence("Killed", reason), verdict="kill")
            self._registry.strike([instance.number])
            self._start(instance, partial(self._registry.kill, [instance.number]))

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)

    def _start(self, instance: Instance, work: Callable[[], Awaitable[object]]) -> None:
        async def in_turn(turn: asyncio.Lock) -> None:
            async with turn:
                try:
                    if instance.number in self._registry.instances:
                        await work()
                except Error as error:
                    log.error("the gateway's order for %s failed: %s", instance.id, error)

        turn = self._turns.setdefault(instance.numbers[0], asyncio.Lock())  # one for each tree
        task = asyncio.create_task(in_turn(turn))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _begin(
        self, instance: Instance, suspension: _Suspension, did: str, reason: str
    ) -> None:
        suspension.found_frozen = any(
            self._is_frozen(each.number) and not self._is_suspended(each)
            for each in self._family(instance)
        )
        suspension.since = time.time_ns()
        self._save()
        await self._freeze(instance, did, _sentence("Suspended", reason))

    async def _freeze(self, instance: Instance, did: str, reason: str) -> None:
        self._record("suspend", instance, did, reason)
        await self._controls.freeze(instance.name, _ROOT)

    async def _end(self, instance: Instance, ended: _Suspension, did: str, reason: str) -> None:
        by_hand = ended.found_frozen or await asyncio.to_thread(
            self._frozen_by_hand, instance, ended.since
        )
        reason = _sentence("Resumed", reason)
        if by_hand:
            self._record(
                "resume", instance, did, f"{reason} A person froze it too, and must thaw it."
            )
        elif any(map(self._is_frozen, instance.numbers[:-1])):
            self._record("resume", instance, did, f"{reason} It stays frozen with its parent.")
        else:
            self._record("resume", instance, did, reason)
            self._controls.thaw(instance.name, _ROOT)
            for each in self._family(instance):
                if (still := self._suspended.get(each.name)) and still.since:
                    await self._freeze(
                        each, min(still.causes)[0], "Still suspended at the gateway."
                    )

    def _frozen_by_hand(self, instance: Instance, since: int) -> bool:
        """Each `freeze` of ours follows a `suspend`."""
        wanted = Filter(agent=instance.name, since=since, ops=("suspend", "freeze"))
        ops = [json.loads(line)["op"] for line in self._store.latest(wanted, 1000)]
        return ops.count("freeze") > ops.count("suspend")

    def _family(self, instance: Instance) -> list[Instance]:
        numbers = sorted(self._registry.family([instance.number]))
        return [self._registry.instances[number] for number in numbers]

    def _is_frozen(self, number: int) -> bool:
        instance = self._registry.instances.get(number)
        return bool(instance and self._controls.info(instance, []).frozen)

    def _is_suspended(self, instance: Instance) -> bool:
        orders = map(self._suspended.get, (*instance.ancestors, instance.name))
        return any(order and order.since for order in orders)

    def _record(self, op: str, instance: Instance, did: str, reason: str, **fields: str) -> None:
        self._note(op, instance, uid=instance.owner, target=did, reason=reason, **fields)

    def _save(self) -> None:
        live = {each.name for each in self._registry.instances.values()}
        self._suspended = {name: each for name, each in self._suspended.items() if name in live}
        begun = {name: each for name, each in self._suspended.items() if each.since}
        try:
            files.save(self._file, msgspec.json.encode(begun))
        except Error as error:
            log.error("%s", error)


def _sentence(done: str, reason: str) -> str:
    return f"{done} by Agent Assembly's gateway{f': {reason}' if reason else ''}."
