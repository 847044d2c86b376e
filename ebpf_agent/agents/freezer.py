"""Stops whole trees of agents where they are, and lets them go on."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from ebpf_agent.abi import Hold, Member
from ebpf_agent.agents import cgroups, processes
from ebpf_agent.agents.registry import Registry
from ebpf_agent.errors import Error, ForbiddenError
from ebpf_agent.kernel.sensor import Sensor

_FORK_GRACE = 2  # seconds; a refused fork can break an agent, so that is a last resort
_PATIENCE = 10  # seconds

_ORDERED = Hold.FROZEN_BY_OWNER | Hold.FROZEN_BY_ROOT


class Freezer:
    """Its state is all in the kernel, so it outlasts the daemon."""

    def __init__(self, sensor: Sensor, registry: Registry) -> None:
        self._sensor, self._registry = sensor, registry

    def is_frozen(self, number: int) -> bool:
        return bool(self._sensor.agent(number).holds & _ORDERED)

    async def freeze(self, numbers: Collection[int], uid: int) -> int:
        """Returns how many processes there are, once none of them runs."""
        self._hold(numbers, Hold.FROZEN_BY_OWNER if uid else Hold.FROZEN_BY_ROOT)
        began = time.monotonic()
        while True:
            family = self._registry.family(numbers)
            if not all(map(self.is_frozen, family)):
                raise Error("it was thawed before it had frozen")
            try:
                still = self._settle(family)
                if still is None and time.monotonic() > began + _PATIENCE:
                    raise Error("some of its processes still wait inside the kernel")
            except (Error, OSError) as error:
                self._hold(numbers, Hold.EVERYTHING)
                raise Error(
                    f"it is not wholly frozen: {error}. Its operations are refused until you "
                    "`thaw` or `kill` it."
                ) from error
            if still is not None:
                # In case somebody who may write to its cgroup lets it out.
                self._hold(numbers, Hold.EVERYTHING)
                return still
            if time.monotonic() > began + _FORK_GRACE:
                self._hold(numbers, Hold.FORKS)
            await asyncio.sleep(0.01)

    def thaw(self, numbers: Collection[int], uid: int) -> int:
        """Returns how many processes there are."""
        family = self._registry.family(numbers)
        slots = [self._sensor.agent(number) for number in family]
        if uid and any(slot.holds & Hold.FROZEN_BY_ROOT for slot in slots):
            raise ForbiddenError("root froze this agent or a sub-agent, so only root may thaw it")
        members = self._members(family)  # while they can't fork
        for slot in slots:
            slot.holds &= Hold.QUARANTINE
        try:
            for member in reversed(members):
                self._apply(cgroups.thaw, member)
        except OSError as error:
            raise Error(f"can't move it out of its frozen cgroup: {error}") from error
        cgroups.tidy()
        return len(members)

    def _settle(self, family: Collection[int]) -> int | None:
        """Freezes what it finds. Returns how many, if all had stopped and none can be missing."""
        forks = self._registry.forks(family)
        members = self._members(family)
        stopped = [self._apply(cgroups.freeze, member) for member in members]
        # One scan can miss a child that was forked just before it. A second can't.
        same = list(map(bytes, members)) == list(map(bytes, self._members(family)))
        settled = all(stopped) and same and forks == self._registry.forks(family)
        return len(members) if settled else None

    def _apply(self, action: Callable[[int], bool | None], member: Member) -> bool:
        """The action's answer, or False if that very process has gone."""
        with suppress(ProcessLookupError), processes.held(member.pid) as pidfd:
            return bool(self._registry.is_same(pidfd, member.birth) and action(member.pid))
        return False

    def _members(self, family: Collection[int]) -> list[Member]:
        return [member for member in self._sensor.members() if member.instance in family]

    def _hold(self, numbers: Collection[int], hold: Hold) -> None:
        for number in self._registry.family(numbers):
            self._sensor.agent(number).holds |= hold
