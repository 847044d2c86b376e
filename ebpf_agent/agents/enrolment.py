"""Makes processes into agents, as far as the caller has a right to."""

import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from ebpf_agent import abi
from ebpf_agent.agents import processes
from ebpf_agent.agents.instance import Instance, Origin, Registration, derive
from ebpf_agent.agents.registry import Registry
from ebpf_agent.api.backend import Caller, Enrolment
from ebpf_agent.errors import Error, ForbiddenError, InputError, NotFoundError

# So that no user, and no agent, can use up the host's slots.
MAX_CLAIMS = 1024

_GONE = (ProcessLookupError, FileNotFoundError, psutil.NoSuchProcess)


def enrol(
    registry: Registry, profiles: Mapping[str, int], caller: Caller, request: Enrolment
) -> Instance:
    """Makes the caller an agent, or a sub-agent of the one that it is in."""
    try:
        instance = _admit(registry, profiles, caller.uid, caller.pid, caller.pidfd, request)
        registry.tag(caller.pidfd, instance)
    except _GONE:
        raise Error("the process ended before it could be enrolled") from None
    return instance


def register(
    registry: Registry, profiles: Mapping[str, int], caller: Caller, pid: int, request: Enrolment
) -> Instance:
    """Adopts a process and everything below it."""
    if Path(f"/proc/{caller.pid}/ns/pid").readlink() != Path("/proc/self/ns/pid").readlink():
        raise InputError("pids mean other processes to the daemon; register from its pid namespace")
    try:
        with processes.held(pid) as pidfd:
            _check_tree(registry, caller, pid, registry.instance_of(pidfd))
            instance = _admit(registry, profiles, caller.uid, pid, pidfd, request)
            registry.tag(pidfd, instance)
    except _GONE:
        raise NotFoundError(f"there is no process {pid}") from None
    _adopt_descendants(registry, pid, instance)
    return instance


def _admit(
    registry: Registry,
    profiles: Mapping[str, int],
    uid: int,
    pid: int,
    pidfd: int,
    request: Enrolment,
) -> Instance:
    if request.profile not in profiles:
        raise InputError(
            f"there is no profile {request.profile!r}; the policy has {', '.join(sorted(profiles))}"
        )
    parent = registry.instance_of(pidfd)
    _check_quota(registry, uid, parent)
    workspace = request.workspace or processes.default_workspace(pid)
    if workspace and len(os.fsencode(workspace)) >= abi.MAX_PATH:
        raise InputError(f"the workspace's path is over the limit of {abi.MAX_PATH - 1} bytes")
    origin = Origin(
        number=registry.next_number(),
        name=secrets.token_hex(6),
        owner=uid,
        user=processes.user_name(uid),
        view=parent.view if parent else registry.hold_view(pid),
        workspace=workspace and os.path.normpath(workspace),
        now=time.time_ns(),
    )
    if processes.has_exited(pidfd):  # then what /proc said may be of another process
        raise ProcessLookupError
    instance = derive(request, origin, parent, time.monotonic())
    registry.add(instance, profiles)
    return instance


def _check_quota(registry: Registry, uid: int, parent: Instance | None) -> None:
    owner = parent.owner if parent else uid
    if owner:
        count = sum(each.owner == owner for each in registry.instances.values())
    else:
        count = len(registry.family(parent.numbers[:1])) if parent else 0
    if count >= MAX_CLAIMS:
        raise ForbiddenError(f"one user or agent may have at most {MAX_CLAIMS} live instances")


def _check_tree(registry: Registry, caller: Caller, pid: int, parent: Instance | None) -> None:
    tree = [pid, *processes.descendants(pid)]
    if os.getpid() in tree or pid == 1 or not psutil.Process(pid).exe():
        raise InputError(f"process {pid} is the daemon, one of its ancestors, or the kernel's")
    if parent and caller.uid not in (0, parent.owner):
        raise ForbiddenError(f"process {pid} belongs to another user's agent")
    for member in tree:
        with suppress(*_GONE), processes.held(member) as pidfd:
            if caller.uid and set(psutil.Process(member).uids()) != {caller.uid}:
                raise ForbiddenError(f"process {member} is not yours; only root may register it")
            if (other := registry.instance_of(pidfd)) not in (None, parent) and other:
                raise InputError(
                    f"process {member}, below {pid}, is already agent {other.id}; "
                    "register a parent before it starts agents"
                )


def _adopt_descendants(registry: Registry, pid: int, instance: Instance) -> None:
    """Tagged processes pass the tag on by themselves, so the passes soon find nothing new."""
    adopting = True
    while adopting:
        adopting = False
        for child in processes.descendants(pid):
            with suppress(*_GONE), processes.held(child) as pidfd:
                current = registry.instance_of(pidfd)
                outside = not current or instance.number not in current.numbers
                if outside and _is_child_of(registry, child, instance):
                    registry.tag(pidfd, instance)
                    adopting = True


def _is_child_of(registry: Registry, pid: int, instance: Instance) -> bool:
    """Asked with the pidfd open, in case the pid was recycled after it was listed."""
    with processes.held(psutil.Process(pid).ppid()) as parent:
        return registry.instance_of(parent) == instance


class Enroller:
    """The daemon's own ways to make agents. Each raises ProcessLookupError if it comes too late."""

    def adopt(self, pid: int, pidfd: int, id: str, profile: str, **fields: object) -> Instance:
        """Makes a process and all below it an agent, or a sub-agent of the one that it is in.

        `fields` are those of the Instance that differ, such as `state` and `evidence`.
        """
        raise NotImplementedError

    def amend(self, instance: Instance, **fields: object) -> Instance:
        """Changes what is known of an instance, such as `evidence` or `wrapped`."""
        raise NotImplementedError

    def bind(self, instance: Instance, profile: str) -> Instance:
        """Adds a layer to an instance and its sub-agents."""
        raise NotImplementedError

    def prove(self, pid: int, pidfd: int, registration: Registration) -> Instance:
        """The gateway has accepted this process's registration."""
        raise NotImplementedError
