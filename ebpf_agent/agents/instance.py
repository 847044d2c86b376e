"""One run of an agent, and the rules by which it gets its name and its layers."""

import re
from typing import NamedTuple

import msgspec

from ebpf_agent import abi
from ebpf_agent.api.backend import AgentInfo, Enrolment
from ebpf_agent.errors import ForbiddenError, InputError

MAX_DEPTH = abi.MAX_LINEAGE - 1

# "@" and "/" are missing, so no claim can spell another user's ID or a sub-agent's.
_ID = re.compile(r"[A-Za-z0-9_.-]{1,128}")


class Binding(NamedTuple):
    """A profile, and the directory that `${workspace}` means in it."""

    profile: str
    workspace: str | None
    holder: int  # the instance under whose number the kernel keeps that directory


class Origin(NamedTuple):
    """What the host says of a new instance."""

    number: int
    name: str
    owner: int
    user: str
    view: int
    workspace: str | None
    now: int


class Registration(msgspec.Struct, frozen=True):
    """One that Agent Assembly's gateway has accepted."""

    did: str
    name: str
    org: str = ""
    team: str = ""
    parent: str = ""  # a DID
    delegation_reason: str = ""
    spawned_by_tool: str = ""


class Instance(msgspec.Struct, frozen=True):
    number: int  # as the kernel knows it
    name: str  # as users do
    identity: str
    profile: str
    team: str | None
    owner: int
    user: str
    view: int
    workspace: str | None
    started: int  # nanoseconds since 1970
    deadline: float | None  # seconds on the monotonic clock, which restarts only with the host
    lineage: tuple[str, ...]  # IDs, from the root down to its own
    ancestors: tuple[str, ...]  # names of the instances above it, likewise
    numbers: tuple[int, ...]  # of those, and then its own
    bindings: tuple[Binding, ...]
    state: str = "registered"  # or how discovery found it
    evidence: tuple[str, ...] = ()
    wrapped: bool = False
    registrations: tuple[Registration, ...] = ()
    workload: str | None = None

    @property
    def id(self) -> str:
        return self.lineage[-1]

    def info(self, pids: list[int]) -> AgentInfo:
        return AgentInfo(
            id=self.id,
            instance=self.name,
            parent=self.lineage[-2] if self.ancestors else None,
            parent_instance=self.ancestors[-1] if self.ancestors else None,
            lineage=self.lineage,
            profile=self.profile,
            team=self.team,
            identity=self.identity,
            user=self.user,
            workspace=self.workspace,
            started=self.started,
            pids=pids,
        )


def derive(request: Enrolment, origin: Origin, parent: Instance | None, clock: float) -> Instance:
    """The instance that a request makes. A sub-agent keeps all that binds its parent."""
    if not _ID.fullmatch(request.id):
        raise InputError("an ID must be 1 to 128 letters, digits, '_', '.' or '-'")
    own = Binding(request.profile, origin.workspace, origin.number)
    assigned = origin.owner == 0 and not parent
    root = Instance(
        number=origin.number,
        name=origin.name,
        identity="assigned" if assigned else "claimed",
        profile=request.profile,
        team=request.team,
        owner=origin.owner,
        user=origin.user,
        view=origin.view,
        workspace=origin.workspace,
        started=origin.now,
        deadline=clock + request.timeout if request.timeout else None,
        lineage=(request.id if assigned else f"{request.id}@{origin.user}",),
        ancestors=(),
        numbers=(origin.number,),
        bindings=(own,),
    )
    if not parent:
        return root
    if len(parent.ancestors) == MAX_DEPTH:
        raise ForbiddenError(f"sub-agents nest at most {MAX_DEPTH} deep")
    if request.team not in (None, parent.team) and parent.team:
        raise ForbiddenError(f"a sub-agent stays in its parent's team, {parent.team}")
    repeated = any(binding[:2] == own[:2] for binding in parent.bindings)
    return msgspec.structs.replace(
        root,
        team=parent.team or request.team,
        owner=parent.owner,
        user=parent.user,
        view=parent.view,
        lineage=(*parent.lineage, f"{parent.id}/{request.id}"),
        ancestors=(*parent.ancestors, parent.name),
        numbers=(*parent.numbers, origin.number),
        bindings=parent.bindings if repeated else (*parent.bindings, own),
    )
