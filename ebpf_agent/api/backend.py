"""What the API needs of the daemon."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ebpf_agent.errors import InputError
lazy from ebpf_agent.audit.store import Store
lazy from ebpf_agent.policy.compiler import Compiled
lazy from ebpf_agent.policy.model import Policy


@dataclass(frozen=True)
class Caller:
    """The process that connected, as the kernel names it."""

    pid: int
    uid: int
    pidfd: int  # Duplicate it to keep it past a return or an await.


@dataclass(frozen=True)
class Status:
    sensor: str
    enforcing: bool
    node: str
    policy: str  # The digest of the policy in force.
    policy_file: str | None
    policy_error: str  # Why the last reload failed, or "".
    profiles: int
    rules: int
    agents: int
    events: int
    events_lost: int
    version: str
    pid: int


@dataclass(frozen=True)
class AgentInfo:
    id: str
    instance: str
    parent: str | None  # The parent's ID.
    parent_instance: str | None
    lineage: Sequence[str]  # IDs, from the root down to this agent.
    profile: str
    team: str | None
    identity: str
    user: str
    workspace: str | None
    started: int  # Nanoseconds since the epoch.
    pids: Sequence[int]
    wrapped: bool = False
    evidence: Sequence[str] = ()
    state: str = "registered"
    frozen: bool = False
    quarantined: bool = False
    marks: Sequence[str] = ()
    profiles: Sequence[str] = ()  # All that bind it.
    name: str | None = None  # The name that goes with a DID.
    registrations: Sequence[str] = ()  # With Agent Assembly, as JSON objects.
    workload: str | None = None  # Its unit, container or cgroup.
    container_id: str | None = None
    # In a pod:
    node: str | None = None
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    image: str | None = None


@dataclass(frozen=True)
class Enrolment:
    """A request to become an agent. What makes a valid ID or profile is for the daemon to say."""

    id: str
    profile: str = "baseline"
    team: str | None = None
    workspace: str | None = None  # Absolute; None stands for the process's working directory.
    timeout: float | None = None  # Seconds.

    def __post_init__(self) -> None:
        if self.team is not None and not (0 < len(self.team) <= 128 and self.team.isprintable()):
            raise InputError("a team's name must be 1 to 128 printable characters")
        if self.workspace is not None and not _is_absolute_path(self.workspace):
            raise InputError("the workspace must be an absolute path")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise InputError("the timeout must be a positive number of seconds")


@dataclass(frozen=True)
class Affected:
    """What a control reached, sub-agents included."""

    instances: list[str]
    processes: int


class Controls(Protocol):
    """Each takes an ID or the name of an instance."""

    async def freeze(self, name: str, uid: int) -> Affected: ...

    def thaw(self, name: str, uid: int) -> Affected: ...

    def quarantine(self, name: str) -> Affected: ...

    def release(self, name: str) -> Affected: ...


class Backend(Protocol):
    """Called on the event loop's thread. Methods refuse by raising an `errors.Error`."""

    @property
    def store(self) -> Store:
        """The audit log."""

    @property
    def controls(self) -> Controls: ...

    def is_agent(self, caller: Caller) -> bool:
        """Whether the caller, which may have exited by now, is inside an agent."""

    def agent_of(self, caller: Caller) -> AgentInfo | None:
        """The instance that the caller is inside."""

    def status(self) -> Status: ...

    def agents(self, owner: int | None) -> list[AgentInfo]:
        """The live instances that this user started, or all for None."""

    def enrol(self, caller: Caller, request: Enrolment) -> AgentInfo:
        """Makes the caller itself an agent, or a sub-agent if it is inside one."""

    def register(self, caller: Caller, pid: int, request: Enrolment) -> AgentInfo:
        """Adopts a running process tree, if the caller has a right to it."""

    async def kill(self, name: str, caller: Caller) -> Affected:
        """Kills those instances by this ID or instance name that the caller has a right to."""

    async def reload(self) -> Status: ...

    async def policy_as_filed(self) -> tuple[Policy, Compiled] | None:
        """The policy in force, unless its file now says something else."""

    def flush(self) -> None:
        """Stores all that has happened so far."""

    async def stored(self) -> None:
        """Returns at the first append after this coroutine starts to run."""


def _is_absolute_path(text: str) -> bool:
    try:
        return os.fsencode(text).startswith(b"/") and "\0" not in text
    except UnicodeEncodeError:
        return False
