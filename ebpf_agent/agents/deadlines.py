"""What falls due in an instance's life: its timeout, and its profiles' `require_sdk`."""

import asyncio
import time
from collections.abc import Callable, Iterable

from ebpf_agent.abi import Mode
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.policy.model import Policy


class Deadlines:
    def __init__(
        self,
        registry: Registry,
        enroller: Enroller,
        flush: Callable[[], None],
        note: Callable[..., None],
    ) -> None:
        self._registry, self._enroller, self._flush, self._note = registry, enroller, flush, note
        self._timers: dict[int, list[asyncio.TimerHandle]] = {}
        self._policy: Policy | None = None

    def configure(self, policy: Policy) -> None:
        if self._policy and self._policy.digest == policy.digest:
            return
        self._policy = policy
        for instance in self._registry.instances.values():
            self.watch(instance)

    def watch(self, instance: Instance) -> None:
        """For a new instance, or one with a new layer."""
        self.dismiss([instance])
        later, timers = asyncio.get_running_loop().call_later, []
        if instance.deadline:
            timers.append(later(instance.deadline - time.monotonic(), self._time_out, instance))
        own = {binding.profile for binding in instance.bindings}
        if instance.ancestors:  # a parent answers for its whole tree
            own -= {
                each.profile for each in self._registry.instances[instance.numbers[-2]].bindings
            }
        for name in own:
            if (
                self._policy
                and (profile := self._policy.profiles.get(name))
                and profile.require_sdk
            ):
                left = instance.started / 1e9 + profile.require_sdk.within - time.time()
                timers.append(later(left, self._demand_sdk, instance.number, name, self._policy))
        if timers:
            self._timers[instance.number] = timers

    def dismiss(self, instances: Iterable[Instance]) -> None:
        for instance in instances:
            for timer in self._timers.pop(instance.number, ()):
                timer.cancel()

    def _time_out(self, instance: Instance) -> None:
        if self._registry.strike([instance.number]):
            self._note("kill", instance, verdict="kill", reason="Its time ran out.")

    def _demand_sdk(self, number: int, name: str, policy: Policy) -> None:
        self._flush()
        registry, profile = self._registry, policy.profiles[name]
        assert profile.require_sdk
        family, members = registry.family([number]), registry.members()
        # With no relay, a registration can't be seen, and an SDK's presence has to do.
        if (
            not family & members.keys()
            or profile.mode is Mode.DISABLED
            or any(
                each.registrations if policy.has_relay else each.wrapped
                for each in map(registry.instances.__getitem__, family)
            )
        ):
            return
        instance, enforced = registry.instances[number], profile.mode is Mode.ENFORCE
        kills = profile.require_sdk.action == "kill-agent"
        if instance.overdue and not (kills and enforced):
            return
        self._enroller.amend(instance, overdue=True)
        if kills and enforced:
            registry.strike([number])
        self._note(
            "unwrapped",
            instance,
            pid=instance.pid,
            verdict="kill" if kills else "flag",
            enforced=enforced,
            rule="require_sdk",
            profile=name,
            reason=f"It did not register through an SDK within {profile.require_sdk.within:g} s.",
        )
