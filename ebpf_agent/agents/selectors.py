"""Applies selectors to processes that are already running. The kernel does so at each exec."""

import asyncio
import logging
import os
from contextlib import suppress

from ebpf_agent.abi import Plea, PleaKind, Role
from ebpf_agent.agents import processes
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.workloads import Workload, is_runtime
from ebpf_agent.errors import Error, InputError
from ebpf_agent.kernel.pleas import Pleas
from ebpf_agent.policy.model import Policy
from ebpf_agent.policy.selection import SPARING, Matcher, assignments

_SETTLING = 0.5  # seconds; a process that changes its user or cgroup is mostly about to exec

log = logging.getLogger(__name__)


class Selectors:
    def __init__(self, registry: Registry, enroller: Enroller, pleas: Pleas) -> None:
        self._registry, self._enroller = registry, enroller
        self._changed: set[int] = set()
        self._matcher = self._latest = Matcher([])  # the latest may be of a refused policy
        pleas.listeners[PleaKind.CHANGED] = self._notice_change

    def check(self, policy: Policy) -> None:
        """Or the next daemon would be an agent, as would `unload`, and both be refused."""
        met = self._matcher_for(policy).matching(Workload.of(os.getpid()).facts)
        for each in assignments(met, on_host=False):
            raise InputError(
                f"{policy.file}: the selector {each.id!r} takes in the daemon itself; "
                "narrow its match"
            )

    def _matcher_for(self, policy: Policy) -> Matcher:
        criteria = [each for each in policy.criteria if each.role is not Role.GOVERN]
        if criteria != self._latest.criteria:
            self._latest = Matcher(criteria)
        return self._latest

    def configure(self, policy: Policy) -> None:
        self._matcher = self._matcher_for(policy)
        if any(each.role is Role.SELECT for each in policy.criteria):
            for pid in processes.descendants(0):
                self._examine(pid)

    def _notice_change(self, plea: Plea, _: bytes) -> None:
        if plea.pid not in self._changed:
            self._changed.add(plea.pid)
            asyncio.get_running_loop().call_later(_SETTLING, self._examine, plea.pid)

    def _examine(self, pid: int) -> None:
        self._changed.discard(pid)
        try:
            # An InputError spares the daemon's ancestors.
            with suppress(ProcessLookupError, InputError), processes.held(pid) as pidfd:
                met = self._matcher.matching(Workload.of(pid).facts)
                may_be_spared = any(each.role in SPARING for each in met)
                on_host = may_be_spared and not self._registry.is_tagged(pidfd) and is_runtime(pid)
                if wanted := assignments(met, on_host=on_host):
                    self._enroller.assign(pid, pidfd, wanted)
        except (Error, OSError) as error:
            log.warning("can't apply the selectors to process %d: %s", pid, error)
