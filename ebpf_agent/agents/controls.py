"""What an operator can do to an agent short of killing it, and the record of who did."""

import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ebpf_agent.agents import cgroups, processes
from ebpf_agent.agents.freezer import Freezer
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.quarantine import Quarantine
from ebpf_agent.agents.registry import Registry
from ebpf_agent.api.backend import Affected, AgentInfo
from ebpf_agent.errors import Error
from ebpf_agent.kernel.sensor import Sensor

log = logging.getLogger(__name__)


class Controls:
    def __init__(
        self, sensor: Sensor, registry: Registry, state_dir: Path, note: Callable[..., None]
    ) -> None:
        self._registry, self._note = registry, note
        self._freezer = Freezer(sensor, registry)
        self._quarantine = Quarantine(sensor, registry, state_dir / "quarantine")
        self.admit(registry.instances.values())

    def admit(self, instances: Collection[Instance]) -> None:
        """Puts new instances in quarantine, if their IDs are."""
        try:
            self._quarantine.enforce(instances)
        except Error as error:
            log.error("%s", error)

    def dismiss(self, instances: Collection[Instance]) -> None:
        """Clears up after instances that have ended."""
        if any(self._freezer.is_frozen(each.number) for each in instances):
            cgroups.tidy()

    def info(self, instance: Instance, pids: list[int], marks: Sequence[str] = ()) -> AgentInfo:
        return instance.info(
            pids,
            marks=marks,
            frozen=self._freezer.is_frozen(instance.number),
            quarantined=self._quarantine.covers(instance),
        )

    async def freeze(self, name: str, uid: int) -> Affected:
        chosen = self._registry.named(name, uid)
        self._record("freeze", "Frozen", uid, chosen)
        numbers = [each.number for each in chosen]
        count = await self._freezer.freeze(numbers, uid)
        return Affected(self._registry.names(numbers), count)

    def thaw(self, name: str, uid: int) -> Affected:
        chosen = self._registry.named(name, uid)
        numbers = [each.number for each in chosen]
        count = self._freezer.thaw(numbers, uid)
        self._record("thaw", "Thawed", uid, chosen)
        return Affected(self._registry.names(numbers), count)

    def quarantine(self, name: str) -> Affected:
        id = self._id_of(name)
        self._quarantine.add(id)
        return self._changed("quarantine", "Quarantined", id)

    def release(self, name: str) -> Affected:
        id = self._id_of(name)
        self._quarantine.remove(id)
        return self._changed("release", "Released", id)

    def _id_of(self, name: str) -> str:
        instances = self._registry.instances.values()
        return next((each.id for each in instances if each.name == name), name)

    def _changed(self, op: str, done: str, id: str) -> Affected:
        family = [each for each in self._registry.instances.values() if id in each.lineage]
        if chosen := [each for each in family if each.id == id]:
            self._record(op, done, 0, chosen)
        else:
            self._note(op, agent=id, lineage=(id,), target=id, reason=f"{done} by root.")
        self._quarantine.enforce(family)
        members = self._registry.members()
        count = sum(len(members.get(each.number, [])) for each in family)
        return Affected([each.name for each in family], count)

    def _record(self, op: str, done: str, uid: int, instances: Collection[Instance]) -> None:
        reason = f"{done} by {processes.user_name(uid)}."
        for instance in instances:
            self._note(op, instance, uid=instance.owner, target=instance.id, reason=reason)
