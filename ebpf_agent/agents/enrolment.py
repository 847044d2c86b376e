"""Makes processes into agents: at a caller's request, or on the daemon's own account."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.abi import Key
from ebpf_agent.agents import adoption, processes
from ebpf_agent.agents.adoption import GONE
from ebpf_agent.agents.instance import Binding, Instance, Origin, Registration, derive, renamed
from ebpf_agent.agents.places import Place
from ebpf_agent.agents.registry import Registry
from ebpf_agent.agents.workloads import Workload
from ebpf_agent.api.backend import Caller, Enrolment
from ebpf_agent.errors import Error, ForbiddenError, InputError, NotFoundError
from ebpf_agent.kernel.generations import Generations
from ebpf_agent.policy.model import Policy
from ebpf_agent.policy.selection import Assignment, Matcher, selecting

# So that no user, and no agent, can use up the host's slots.
MAX_CLAIMS = 1024
MAX_REGISTRATIONS = 1024  # of one process

Announce = Callable[[str, Instance], None]


class Enroller:
    """What the daemon does on its own account raises ProcessLookupError if it comes too late."""

    def __init__(self, registry: Registry, generations: Generations, announce: Announce) -> None:
        """`announce` is told of each `start`, `bind` and `register`."""
        self._registry, self._generations, self._announce = registry, generations, announce
        # In a cluster this adds what is known of the pod, with the help of a pid unless that is 0.
        self.complete: Callable[[Place, int], Place] = lambda place, _: place

    def locate(self, workload: Workload, pid: int) -> Place | None:
        return (place := Place.of(workload.cgroup)) and self.complete(place, pid)

    def configure(self, policy: Policy) -> None:
        self._policy = policy
        self._matcher = Matcher(
            [selecting(s) for s in policy.selectors if s.match.needs_registration]
        )

    # At a caller's request

    def enrol(self, caller: Caller, request: Enrolment) -> Instance:
        """Makes the caller an agent, or a sub-agent of the one that it is in."""
        try:
            instance = self._admit(caller.uid, caller.pid, caller.pidfd, request)
        except GONE:
            raise Error("the process ended before it could be enrolled") from None
        self._announce("start", instance)
        return instance

    def register(self, caller: Caller, pid: int, request: Enrolment) -> Instance:
        """Adopts a process and everything below it."""
        if Path(f"/proc/{caller.pid}/ns/pid").readlink() != Path("/proc/self/ns/pid").readlink():
            raise InputError(
                "pids mean other processes to the daemon; register from its pid namespace"
            )
        try:
            with processes.held(pid) as pidfd:
                adoption.check_spares_daemon(pid)
                parent = self._registry.instance_of(pidfd)
                adoption.check_right(self._registry, caller.uid, pid, parent)
                instance = self._admit(caller.uid, pid, pidfd, request)
        except GONE:
            raise NotFoundError(f"there is no process {pid}") from None
        return self._take_tree(instance)

    # On the daemon's own account

    def adopt(self, pid: int, pidfd: int, id: str, profile: str, **fields: Any) -> Instance:
        """Makes a process and all below it an agent, or a sub-agent of the one that it is in.

        `fields` are those of the Instance that differ, such as `state` and `evidence`.
        """
        fields = {"identity": "discovered", "adopted": True, **fields}
        request = Enrolment(id, profile, fields.pop("team", None))
        try:
            adoption.check_spares_daemon(pid)
            instance = self._admit(Workload.of(pid).uid, pid, pidfd, request, **fields)
        except GONE:
            raise ProcessLookupError from None
        return self._take_tree(instance)

    def assign(self, pid: int, pidfd: int, assignments: Sequence[Assignment]) -> Instance | None:
        """Puts a running process, and all below it, under those selectors that do not yet bind it.
        Returns its instance."""
        current = self._registry.instance_of(pidfd)
        bound = {binding.selector for binding in current.bindings} if current else ()
        if not (wanted := [each for each in assignments if each.print not in bound]):
            return current
        first = wanted[0]
        if not current or current.pid != pid:
            team = None if current and current.team else first.team
            fields = {"identity": "assigned", "team": team, "selector": first.print}
            current = self.adopt(pid, pidfd, first.id, first.profile, **fields)
        return self.extend(current, wanted)

    def extend(self, instance: Instance, assignments: Sequence[Assignment]) -> Instance:
        """Puts an instance under selectors. The first names it, if only discovery has so far."""
        if instance.state == "ungoverned" and not instance.ancestors:
            first = assignments[0]
            self._rename(instance, first.id)
            vouched = {"identity": "assigned", "state": "registered", "admitted": True, "owner": 0}
            instance = self.amend(instance, profile=first.profile, team=first.team, **vouched)
        for each in assignments:
            if all(binding.selector != each.print for binding in instance.bindings):
                instance = self.bind(instance, each.profile, each.print)
        return instance

    def enclose(self, pid: int, pidfd: int, first: Assignment) -> Instance:
        """A new instance for a process's whole container. Nothing is tagged yet, since a process
        that waits at its exec goes on as soon as it is, and must find every layer there."""
        request = Enrolment(first.id, first.profile, first.team)
        fields = {"identity": "assigned", "adopted": True, "selector": first.print}
        instance = self._create(Workload.of(pid).uid, pid, pidfd, request, None, **fields)
        self._announce("start", instance)
        return instance

    def amend(self, instance: Instance, **fields: Any) -> Instance:
        """Changes what is known of an instance, such as `evidence` or `wrapped`."""
        amended = replace(self._present(instance), **fields)
        self._registry.update(amended)
        return amended

    def bind(self, instance: Instance, profile: str, selector: int = 0) -> Instance:
        """Adds a layer to an instance and its sub-agents."""
        instance = self._present(instance)
        self._check_profile(profile)
        binding = Binding(profile, instance.workspace, instance.number, selector)
        family = [self._registry.instances[n] for n in self._registry.family([instance.number])]
        for each in [each.bound_by(binding) for each in family]:  # all, or at the limit none
            if each.bindings != self._registry.instances[each.number].bindings:
                self._registry.update(each)
                self._registry.set_bindings(each, self._generations.current.profiles)
                self._announce("bind", each)
        return self._present(instance)

    def prove(self, pid: int, pidfd: int, registration: Registration) -> Instance:
        """The gateway has accepted this process's registration."""
        said = {Key.DID: registration.did, Key.NAME: registration.name, Key.TEAM: registration.team}
        facts = {**Workload.of(pid).facts, **{key: [value] for key, value in said.items()}}
        met = self._matcher.matching(facts)
        selectors = [each.assignment for each in met if each.assignment]
        # Any key can register any name, so only a pinned DID stands in for the usual profile.
        pinned = [
            each.assignment.profile for each in met if each.assignment and each.needs >> Key.DID & 1
        ]
        ungoverned = self._policy.ungoverned
        usual = ungoverned.profile if ungoverned.action == "govern" else "baseline-sdk"
        profile = pinned[0] if pinned else usual
        instance = self._host(pid, pidfd, registration, profile)
        if len(instance.registrations) >= MAX_REGISTRATIONS:
            raise ForbiddenError(f"one process may register at most {MAX_REGISTRATIONS} agents")
        others = (each for each in instance.registrations if each.did != registration.did)
        instance = self.amend(instance, registrations=(*others, registration), wrapped=True)
        parent = self._parent_of(registration, instance.owner)
        inherited = [binding.profile for binding in parent.bindings] if parent else []
        for name in profile, *(selector.profile for selector in selectors), *inherited:
            if all(binding.profile != name for binding in instance.bindings):
                instance = self.bind(instance, name)
        self._announce("register", instance)
        return instance

    def _host(self, pid: int, pidfd: int, registration: Registration, profile: str) -> Instance:
        """The instance that is to hold a registration."""
        current = self._registry.instance_of(pidfd)
        proven = {"identity": "proven", "state": "registered", "admitted": True}
        if current and current.pid == pid and current.registrations:
            return current
        if current and current.pid == pid and current.adopted and current.identity != "assigned":
            # Discovery sees an SDK load before it registers, and this is the same agent.
            self._rename(current, registration.did)
            return self.amend(current, team=current.team or registration.team or None, **proven)
        uid = Workload.of(pid).uid
        parent = self._parent_of(registration, current.owner if current else uid)
        # It may join its parent's lineage only if that loses it none of its own.
        if (
            not parent
            or (current and current.number not in parent.numbers)
            or parent.view != (current.view if current else self._registry.hold_view(pid))
        ):
            parent = current
        team = None if parent and parent.team else registration.team or None
        request = Enrolment(registration.did, profile, team)
        adoption.check_spares_daemon(pid)
        return self._take_tree(self._admit(uid, pid, pidfd, request, parent=parent, **proven))

    def _rename(self, instance: Instance, id: str) -> None:
        for number in self._registry.family([instance.number]):
            each = self._registry.instances[number]
            self._registry.update(renamed(each, len(instance.ancestors), id))

    def _parent_of(self, registration: Registration, owner: int) -> Instance | None:
        """The gateway takes a child's word for its parent, so this must be the same user's."""
        for each in self._registry.instances.values():
            dids = (other.did for other in each.registrations)
            if each.owner == owner and registration.parent in dids:
                return each
        return None

    def _admit(self, uid: int, pid: int, pidfd: int, request: Enrolment, **fields: Any) -> Instance:
        instance = self._create(uid, pid, pidfd, request, **fields)
        self._registry.tag(pidfd, instance)
        return instance

    def _create(
        self,
        uid: int,
        pid: int,
        pidfd: int,
        request: Enrolment,
        parent: Instance | None = None,
        **fields: Any,
    ) -> Instance:
        registry, workload = self._registry, Workload.of(pid)
        self._check_profile(request.profile)
        parent = parent or registry.instance_of(pidfd)
        self.check_quota(uid, parent)
        workspace = request.workspace or processes.default_workspace(pid)
        if workspace and len(os.fsencode(workspace)) >= abi.MAX_PATH:
            raise InputError(f"the workspace's path is over the limit of {abi.MAX_PATH - 1} bytes")
        with registry.reservation() as number:
            origin = Origin(
                number=number,
                name=secrets.token_hex(6),
                owner=uid,
                user=processes.user_name(uid),
                view=parent.view if parent else registry.hold_view(pid),
                workspace=workspace and os.path.normpath(workspace),
                now=time.time_ns(),
                pid=pid,
                workload=workload.name,
                place=self.locate(workload, pid),
                selector=fields.pop("selector", 0),
            )
            if processes.has_exited(pidfd):  # then what /proc said may be of another process
                raise ProcessLookupError
            identity = fields.pop("identity", None)
            instance = derive(request, origin, parent, time.monotonic(), identity)
            run_by = self._policy.profiles[request.profile].run_by
            if run_by and not parent and processes.is_among(uid, run_by.users, run_by.groups):
                fields["admitted"] = True
            instance = replace(instance, **fields)
            registry.add(instance, self._generations.current.profiles)
        return instance

    def _take_tree(self, instance: Instance) -> Instance:
        adoption.adopt_descendants(self._registry, instance.pid, instance)
        self._announce("start", instance)
        return instance

    def _present(self, instance: Instance) -> Instance:
        if instance.number not in self._registry.instances:
            raise ProcessLookupError
        return self._registry.instances[instance.number]

    def _check_profile(self, name: str) -> None:
        if name not in (profiles := self._policy.profiles):
            raise InputError(
                f"there is no profile {name!r}; the policy has {', '.join(sorted(profiles))}"
            )

    def check_quota(self, uid: int, parent: Instance | None) -> None:
        owner = parent.owner if parent else uid
        if owner:
            count = sum(each.owner == owner for each in self._registry.instances.values())
        else:
            count = len(self._registry.family(parent.numbers[:1])) if parent else 0
        if count >= MAX_CLAIMS:
            raise ForbiddenError(f"one user or agent may have at most {MAX_CLAIMS} live instances")
