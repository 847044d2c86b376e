"""One live process of each instance. While these all run, no instance can have ended."""

from contextlib import suppress
from operator import attrgetter

from ebpf_agent.agents import processes
from ebpf_agent.agents.lookout import Lookout
from ebpf_agent.agents.registry import Registry


class Witnesses:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._lookout = registry, Lookout()
        self._complete_at: int | None = None  # the registry's revision

    def vouch_for_all(self) -> bool:
        if self._lookout.forget_exited():
            self._complete_at = None
        return self._complete_at == self._registry.revision

    def appoint(self) -> None:
        """A process only ever moves to a sub-agent, which keeps its parent alive too."""
        registry = self._registry
        self._lookout.keep_only(registry.instances)
        members = registry.members() if (lacking := self._lacking()) else {}
        for number in lacking & members.keys():
            oldest = min(members[number], key=attrgetter("birth"))
            with suppress(OSError), processes.held(oldest.pid) as pidfd:
                if registry.is_same(pidfd, oldest.birth):
                    self._lookout.watch(number, pidfd)
        self._complete_at = None if self._lacking() else registry.revision

    def _lacking(self) -> set[int]:
        instances = self._registry.instances
        return set(instances).difference(*(instances[n].numbers for n in self._lookout.watched))
