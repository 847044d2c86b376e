"""Tags the processes of a tree that is already running."""

import os
from contextlib import suppress

import psutil

from ebpf_agent.agents import processes
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.errors import Error, ForbiddenError, InputError

GONE = (ProcessLookupError, FileNotFoundError, psutil.NoSuchProcess)


def check_spares_daemon(pid: int) -> None:
    ours = psutil.Process()
    # The kernel's threads have no memory of their own.
    if (
        pid in (1, ours.pid, *(each.pid for each in ours.parents()))
        or not psutil.Process(pid).memory_info().vms
    ):
        raise InputError(f"process {pid} is the daemon, one of its ancestors, or the kernel's")


def check_right(registry: Registry, uid: int, pid: int, parent: Instance | None) -> None:
    """Whether this user may register the tree."""
    if parent and uid not in (0, parent.owner):
        raise ForbiddenError(f"process {pid} belongs to another user's agent")
    for member in pid, *processes.descendants(pid):
        with suppress(*GONE), processes.held(member) as pidfd:
            if uid and set(psutil.Process(member).uids()) != {uid}:
                raise ForbiddenError(f"process {member} is not yours; only root may register it")
            if (other := registry.instance_of(pidfd)) not in (None, parent) and other:
                raise InputError(
                    f"process {member}, below {pid}, is already agent {other.id}; "
                    "register a parent before it starts agents"
                )


def adopt_descendants(registry: Registry, pid: int, instance: Instance) -> None:
    """Tagged processes pass the tag on by themselves, so the passes soon find nothing new.

    A process of any other agent than the parent stays as it is, or it would shed layers.
    """
    former = instance.numbers[-2] if instance.ancestors else None
    adopting = True
    while adopting:
        adopting = False
        for child in processes.descendants(pid):
            with suppress(*GONE, Error), processes.held(child) as pidfd:
                current = registry.instance_of(pidfd)
                free = not current or current.number == former
                if free and child != os.getpid() and _is_child_of(registry, child, instance):
                    registry.tag(pidfd, instance)
                    adopting = True


def _is_child_of(registry: Registry, pid: int, instance: Instance) -> bool:
    """Asked with the pidfd open, in case the pid was recycled after it was listed."""
    with processes.held(psutil.Process(pid).ppid()) as parent:
        holder = registry.instance_of(parent)
        return holder is not None and holder.number == instance.number
