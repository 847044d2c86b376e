"""The bcc sensor, as the daemon sees it."""

import asyncio
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ebpf_agent import abi, pidfds
from ebpf_agent.agents import processes
from ebpf_agent.errors import Error
from ebpf_agent.kernel import bcc
from ebpf_agent.kernel.bcc import fitness, state, traces
from ebpf_agent.kernel.bcc.feed import Feed
from ebpf_agent.kernel.bcc.judge import Judge
from ebpf_agent.kernel.bcc.probes import Probes
from ebpf_agent.kernel.bcc.state import Process, Snapshot
from ebpf_agent.kernel.libbpf import Handle, Map
from ebpf_agent.kernel.pins import Notes
from ebpf_agent.kernel.ring import Records
from ebpf_agent.kernel.sensor import CANARY, FORMAT, GapListener, Sensor, Slots, check_format
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import Policy

_SAVE_INTERVAL = 1  # seconds
_DOWN = "The bcc sensor saw nothing of this agent while the daemon was down."


class BccSensor(Sensor):
    kind = bcc.TITLE
    after_the_fact = True

    def __init__(self, probes: Probes, notes: Notes, stack: ExitStack) -> None:
        self._probes, self._notes, self._stack = probes, notes, stack
        self.origin, self.daemon = secrets.token_hex(8), os.getpid()
        self.maps = defaultdict(state.MemoryMap)
        self.counters, self._agents = abi.Counters(), Slots()
        self._roots: dict[int, int] = {}
        self.ring = self._feed = Feed(self, probes, self._roots, self._eventfd())
        self._saved: set[int] = set()
        prove(probes)
        for snapshot in notes.read("snapshot", Snapshot):
            self._resume(snapshot)
        self.set_clock()

    def _eventfd(self) -> int:
        return self._stack.enter_context(Handle(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))).fd

    def own_map(self, name: str) -> Map:
        return self.maps[name]

    def own_ring(self, name: str) -> Records:
        return state.EmptyRing(self._eventfd())

    def check(self, policy: Policy) -> None:
        fitness.check_policy(policy)

    def install(self, generation: int, era: int, policy: Policy, compiled: Compiled) -> None:
        self._feed.judge = Judge(generation, policy, compiled)

    def attach(self) -> int:
        return self._probes.hooks

    async def run(self, on_gap: GapListener) -> None:
        # Polling a perf buffer clears its readiness, so these are watched without a break.
        loop = asyncio.get_running_loop()
        for fd in self._probes.descriptors:
            loop.add_reader(fd, os.eventfd_write, self._feed.fd, 1)
        self._feed.on_gap = on_gap
        try:
            while True:
                os.eventfd_write(self._feed.fd, 1)
                await asyncio.sleep(_SAVE_INTERVAL)
                self.save()
        finally:
            for fd in self._probes.descriptors:
                loop.remove_reader(fd)

    def skipped_hooks(self) -> int:
        return 0

    def reserve(self) -> int:
        for _ in range(abi.MAX_AGENTS):
            self.counters.last_instance += 1
            if not (slot := self.agent(self.counters.last_instance)).taken:
                slot.taken = self.counters.last_instance
                return int(slot.taken)
        return 0

    def free(self, instance: int) -> None:
        super().free(instance)
        self._feed.forget(instance)
        if instance in self._roots:
            os.close(self._roots.pop(instance))

    def forks(self, instance: int) -> int:
        return self._probes.forks.count(instance % abi.MAX_AGENTS)

    def tag(self, pidfd: int) -> abi.Tag | None:
        pid = _pid_of(pidfd)
        return self._probes.tags.get(pid, abi.Tag) if pid > 0 else None

    def set_tag(self, pidfd: int, tag: abi.Tag) -> None:
        if (pid := _pid_of(pidfd)) <= 0:
            raise ProcessLookupError
        self._follow(pid, tag)
        if tag.instance not in self._saved:  # or the next daemon would have its note, and no slot
            self.save()

    def _follow(self, pid: int, tag: abi.Tag) -> None:
        if (root := self.agent(tag.instance).lineage[0]) not in self._roots:
            self._roots[root] = os.open(f"/proc/{pid}/root", os.O_PATH)
        self._probes.tags.set(pid, tag)

    def members(self) -> list[abi.Member]:
        tags, found = self._probes.tags, []
        for pid in tags.keys():  # noqa: SIM118
            try:
                with processes.held(pid) as pidfd:
                    if (tag := tags.get(pid, abi.Tag)) and not processes.has_exited(pidfd):
                        found.append(abi.Member(tag.instance, pid, tag.birth))
            except ProcessLookupError:
                tags.discard(pid)
        return sorted(found, key=lambda member: member.birth)

    def save(self) -> None:
        numbers = sorted(self.instances())
        snapshot = Snapshot(
            FORMAT,
            bytes(self.counters),
            [bytes(self.agent(number)) for number in numbers],
            [(each, path) for each in numbers if (path := self.workspace(each)) is not None],
            [
                Process(member.pid, started, member.instance)
                for member in self.members()
                if (started := state.started(member.pid))
            ],
        )
        self._notes.write("snapshot", snapshot)
        self._saved = set(numbers)

    def _resume(self, snapshot: Snapshot) -> None:
        """Takes up the processes that the last daemon knew, and the children they have now."""
        check_format(snapshot.format)
        self.counters = abi.Counters.from_buffer_copy(snapshot.counters)
        for slot in map(abi.Agent.from_buffer_copy, snapshot.slots):
            self._agents[slot.instance % abi.MAX_AGENTS] = slot
        for number, path in snapshot.workspaces:
            self.set_workspace(number, path)
        known = [each for each in snapshot.processes if state.started(each.pid) == each.started]
        owners = {each.pid: each.instance for each in known}
        for number in set(owners.values()):
            self._feed.gap(_DOWN, instance=number)
        while owners:  # those that are tagged pass it on by themselves, so the passes soon end
            for pid, number in owners.items():
                with suppress(FileNotFoundError, ProcessLookupError):
                    self._follow(pid, abi.Tag(number, birth=time.monotonic_ns()))
            tagged = {member.pid: member.instance for member in self.members()}
            owners = {
                pid: tagged[parent]
                for pid, parent in state.parents().items()
                if parent in tagged and pid not in tagged
            }


@contextmanager
def load(notes: Notes) -> Iterator[BccSensor]:
    with ExitStack() as stack:
        sensor = BccSensor(Probes(stack), notes, stack)
        try:
            yield sensor
        finally:
            sensor.save()


def prove(probes: Probes) -> None:
    """The open that a tagged process's child makes must be seen, and named."""
    probes.tags.set(os.getpid(), abi.Tag(CANARY))
    try:
        if not (canary := os.fork()):
            try:
                os.open("/proc/version", os.O_RDONLY)
            finally:
                os._exit(0)
    finally:
        probes.tags.discard(os.getpid())
    os.waitpid(canary, 0)
    seen = map(traces.parse, probes.take(1 << 20))
    if (canary, "/proc/version") not in ((t.event.pid, traces.path_of(p.start)) for t, p in seen):
        raise Error(
            "the bcc sensor is attached, but missed its canary. "
            "Check that the kernel's headers are those of the running kernel."
        )


def _pid_of(pidfd: int) -> int:
    """Not above 0 once the process is gone."""
    info = Path(f"/proc/self/fdinfo/{pidfd}").read_text()
    pid = int(info.partition("Pid:")[2].split()[0])
    try:
        pidfds.send_signal(pidfd, 0)  # before 5.5, the number stays after that
    except ProcessLookupError:
        return 0
    return pid
