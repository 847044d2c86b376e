"""Names the instances that the kernel has made for selectors, from what it left in their slots."""

import secrets
from contextlib import suppress

from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.agents import processes
from ebpf_agent.agents.enrolment import Announce, Enroller
from ebpf_agent.agents.instance import Binding, Instance, Origin, derive
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.workloads import Workload
from ebpf_agent.api.backend import Enrolment
from ebpf_agent.errors import ForbiddenError
from ebpf_agent.kernel.generations import Generations
from ebpf_agent.kernel.sensor import Sensor


class Newcomers:
    def __init__(
        self,
        sensor: Sensor,
        registry: Registry,
        generations: Generations,
        enroller: Enroller,
        announce: Announce,
    ) -> None:
        self._sensor, self._registry, self._generations = sensor, registry, generations
        self._enroller, self._announce = enroller, announce
        self._seen = -1

    def welcome(self) -> None:
        """Call it before looking up a number that came from the kernel."""
        if self._seen != (made := self._sensor.counters.selected):
            self._seen = made
            for number in sorted(self._sensor.instances() - self._registry.instances.keys()):
                self._welcome(self._sensor.agent(number))

    def _welcome(self, slot: abi.Agent) -> None:
        registry, profiles = self._registry, self._generations.current.profiles
        numbers = [number for number in slot.lineage if number]
        parent = registry.instances.get(numbers[-2]) if len(numbers) > 1 else None
        instance = self._describe(slot, parent)
        try:
            if parent:
                self._enroller.check_quota(parent.owner, parent)
                instance = self._inherit(instance, parent, slot)
            # A reload in that very moment may have taken its profile away.
            viable = all(each.profile in profiles for each in instance.bindings)
        except ForbiddenError:
            viable = False
        registry.update(instance)
        if viable:
            registry.set_bindings(instance, profiles)
        self._announce("start", instance)
        if slot.doomed or not viable:
            registry.strike([instance.number])
        slot.birth.unseen = 0

    def _describe(self, slot: abi.Agent, parent: Instance | None) -> Instance:
        birth, number = slot.birth, slot.instance
        inherited = slot.binding_count - birth.bindings
        prints = [each.selector for each in slot.bindings[inherited : slot.binding_count]]
        assignments = {each.print: each for each in self._generations.assignments(prints)}
        first, workload, place = next(iter(assignments.values())), None, None
        with suppress(OSError):  # it may be long gone
            found = Workload.of(birth.pid)
            workload, place = found.name, self._enroller.locate(found, birth.pid)
            self._registry.hold_view(birth.pid)
        origin = Origin(
            number=number,
            name=secrets.token_hex(6),
            owner=birth.uid,
            user=processes.user_name(birth.uid),
            view=slot.view,
            workspace=self._sensor.workspace(number),
            now=self._sensor.counters.boot_time + birth.time,
            pid=birth.pid,
            workload=workload,
            place=place or (parent.place if parent else None),
        )
        request = Enrolment(first.id, first.profile, None if parent and parent.team else first.team)
        # The kernel's bindings stand as they are, since it is already judging by them.
        bindings = (*parent.bindings[:inherited],) if parent else ()
        bindings += tuple(
            Binding(assignments[p].profile, origin.workspace, number, p) for p in prints
        )
        above = parent and replace(parent, bindings=())
        instance = derive(request, origin, above, 0, "assigned" if first.vouched else "discovered")
        state = "registered" if first.vouched else "ungoverned"
        return replace(instance, bindings=bindings, state=state, adopted=True)

    def _inherit(self, instance: Instance, parent: Instance, slot: abi.Agent) -> Instance:
        """Adds what was put on the parent while we did not know of this one."""
        above = self._sensor.agent(parent.number)
        slot.doomed |= above.doomed
        slot.holds |= above.holds
        for binding in parent.bindings:
            instance = instance.bound_by(binding)
        return instance
