"""The live instances. The kernel has a slot and a note for each, so they outlast the daemon."""

import asyncio
import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_

from ebpf_agent import abi, pidfds
from ebpf_agent.agents import processes
from ebpf_agent.agents.instance import Instance
from ebpf_agent.errors import Error, NotFoundError
from ebpf_agent.kernel.pins import Notes
from ebpf_agent.kernel.sensor import Sensor

_KILL_PATIENCE = 10  # seconds
_CLOCK_TICK = 10_000_000  # nanoseconds by which a file's times may lag

Members = Mapping[int, list[abi.Member]]


class Registry:
    def __init__(self, sensor: Sensor, notes: Notes) -> None:
        self._sensor, self._notes = sensor, notes
        self._views: dict[int, int] = {}
        self.revision = 0  # grows with each change, so that chores can tell when there is none
        self.catch_up: Callable[[], None] = lambda: None  # adds those that the kernel has made
        stored = sorted(notes.read("agent-*", Instance), key=lambda each: each.number)
        self.instances = {each.number: each for each in stored}
        for member in sensor.members():
            with suppress(OSError):
                self.hold_view(member.pid)

    def hold_view(self, pid: int) -> int:
        """The number of the process's mount namespace, which now lasts until the next sweep finds
        no instance that uses it."""
        descriptor = processes.open_view(pid)
        view = os.fstat(descriptor).st_ino
        if self._views.setdefault(view, descriptor) == descriptor:
            self.revision += 1
        else:
            os.close(descriptor)
        return view

    @contextmanager
    def reservation(self) -> Iterator[int]:
        """A number for an instance that is to be added."""
        if not (number := self._sensor.reserve()):
            raise Error(f"this host already has {abi.MAX_AGENTS} live agents, which is the limit")
        try:
            yield number
        finally:
            if number not in self.instances:
                self._sensor.free(number)

    def add(self, instance: Instance, profiles: Mapping[str, int]) -> None:
        """Gives the instance its slot. It has no processes until they are tagged."""
        number = instance.number
        self.update(instance)
        if instance.workspace:
            self._sensor.set_workspace(number, instance.workspace)
        slot = self._sensor.agent(number)
        slot.view = instance.view
        # ctypes would keep an entry for each place that a whole structure was assigned to.
        ctypes.memset(ctypes.addressof(slot.birth), 0, ctypes.sizeof(abi.Birth))
        slot.doomed = slot.marks = slot.observed_marks = slot.pleaded = slot.heard = 0
        slot.holds = self._sensor.agent(instance.numbers[-2]).holds if instance.ancestors else 0
        slot.started = self.instances[instance.numbers[0]].started - _CLOCK_TICK
        slot.lineage[:] = instance.numbers + (0,) * (abi.MAX_LINEAGE - len(instance.numbers))
        self.set_bindings(instance, profiles)
        slot.instance = number

    def update(self, instance: Instance) -> None:
        self._notes.write(f"agent-{instance.number}", instance)
        self.instances[instance.number] = instance
        self.revision += 1

    def set_bindings(self, instance: Instance, profiles: Mapping[str, int]) -> None:
        """Those of a live instance may only grow."""
        slot = self._sensor.agent(instance.number)
        for entry, binding in zip(slot.bindings, instance.bindings, strict=False):
            entry.profile, entry.selector = profiles[binding.profile], binding.selector
            entry.workspace = binding.holder if binding.workspace else 0
        slot.binding_count = len(instance.bindings)
        slot.epoch += 1

    def tag(self, pidfd: int, instance: Instance) -> None:
        tag = self._sensor.tag(pidfd) or abi.Tag(birth=time.clock_gettime_ns(time.CLOCK_BOOTTIME))
        tag.instance = instance.number
        tag.flags |= abi.TagFlag.TAINTED  # until it execs, nobody knows what code it has loaded
        self._sensor.set_tag(pidfd, tag)

    def is_tagged(self, pidfd: int) -> bool:
        return self._sensor.tag(pidfd) is not None

    def is_same(self, pidfd: int, birth: int) -> bool:
        """Whether this is the process that was born then, and no heir to its pid."""
        tag = self._sensor.tag(pidfd)
        return tag is not None and tag.birth == birth

    def marks(self, instance: Instance) -> int:
        return int(self._sensor.agent(instance.numbers[0]).marks)

    def marks_in_use(self) -> int:
        slots = map(self._sensor.agent, self.instances)
        return reduce(or_, (slot.marks | slot.observed_marks for slot in slots), 0)

    def instance_of(self, pidfd: int) -> Instance | None:
        tag = self._sensor.tag(pidfd)
        if tag is None:
            return None
        self.catch_up()
        if tag.instance not in self.instances or self._sensor.agent(tag.instance).doomed:
            raise Error("that process belongs to an agent that has been ended")
        return self.instances[tag.instance]

    def members(self) -> Members:
        """The live processes of each instance."""
        members = defaultdict(list)
        for member in self._sensor.members():
            members[member.instance].append(member)
        return members

    def family(self, numbers: Collection[int]) -> set[int]:
        """The instances, with all their sub-agents."""
        wanted = set(numbers)
        return {n for n, each in self.instances.items() if not wanted.isdisjoint(each.numbers)}

    def named(self, name: str, uid: int) -> list[Instance]:
        """The instances by this ID or name that the user has a right to. There is at least one."""
        chosen = [
            each
            for each in self.instances.values()
            if name in (each.id, each.name) and uid in (0, each.owner)
        ]
        if not chosen:
            raise NotFoundError(
                f"no running agent of yours is called {name!r}; see `ebpf-agent ps`"
            )
        return chosen

    def names(self, numbers: Collection[int]) -> list[str]:
        """Of the instances and all their sub-agents."""
        return [self.instances[number].name for number in sorted(self.family(numbers))]

    def forks(self, numbers: Collection[int]) -> list[int]:
        """Changes whenever one of the instances forks."""
        return list(map(self._sensor.forks, numbers))

    def finished(self) -> list[Instance]:
        """The instances that have no process left, nor a sub-agent with one."""
        if idle := self._without_processes(self.instances):
            # One scan can miss a chain of processes that each fork and exit. Two can't, unless
            # there was a fork meanwhile.
            forks = {number: self._sensor.forks(number) for number in idle}
            idle = self._without_processes(self._without_processes(idle))
            idle = self._without(idle, [n for n in forks if self._sensor.forks(n) != forks[n]])
        return [self.instances[number] for number in sorted(idle, reverse=True)]

    def _without_processes(self, numbers: Collection[int]) -> set[int]:
        return self._without(numbers, {member.instance for member in self._sensor.members()})

    def _without(self, numbers: Collection[int], alive: Collection[int]) -> set[int]:
        left = set(numbers).difference(alive)
        return left.difference(*map(self._lineage, alive)) if left else left

    def _lineage(self, number: int) -> Sequence[int]:
        if instance := self.instances.get(number):
            return instance.numbers
        slot = self._sensor.agent(number)  # the kernel may have made one that we have yet to see
        return slot.lineage if slot.taken == number else ()

    def remove(self, instances: Collection[Instance]) -> None:
        for instance in instances:
            self._sensor.free(instance.number)
            self._notes.remove(f"agent-{instance.number}")
            del self.instances[instance.number]
            self.revision += 1
        for view in self._views.keys() - {each.view for each in self.instances.values()}:
            os.close(self._views.pop(view))

    def doomed(self) -> list[int]:
        return [number for number in self.instances if self._sensor.agent(number).doomed]

    def kill_process(self, pid: int, birth: int) -> bool:
        """Returns whether that very process was still there to be killed."""
        with suppress(ProcessLookupError), processes.held(pid) as pidfd:
            if self.is_same(pidfd, birth) and not processes.has_exited(pidfd):
                pidfds.send_signal(pidfd, signal.SIGKILL)
                return True
        return False

    def strike(self, numbers: Collection[int]) -> set[int]:
        """Stops the instances and their sub-agents from forking, and signals every process of
        theirs. Returns its pids."""
        family = self.family(numbers)
        for number in family:
            self._sensor.agent(number).doomed = 1
        victims = [member for member in self._sensor.members() if member.instance in family]
        for victim in victims:
            self.kill_process(victim.pid, victim.birth)
        return {victim.pid for victim in victims}

    async def kill(self, numbers: Collection[int]) -> int:
        """Strikes until no process is left. Returns how many there were."""
        killed: set[int] = set()
        deadline = time.monotonic() + _KILL_PATIENCE
        while left := self.strike(numbers) or self.strike(numbers):
            killed |= left
            if time.monotonic() > deadline:
                raise Error(
                    f"{len(left)} of its processes, pid {min(left)} among them, are killed but "
                    "still wait inside the kernel. They will run no more code."
                )
            await asyncio.sleep(0.01)
        return len(killed)
