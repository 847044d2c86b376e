"""One run of an agent, and the rules by which it gets its name and its layers."""

import re
from typing import Any, NamedTuple, Self

import msgspec

from ebpf_agent import abi
from ebpf_agent.agents.places import Place, shown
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
    selector: int = 0  # the fingerprint of the one that added it


class Origin(NamedTuple):
    """What the host says of a new instance."""

    number: int
    name: str
    owner: int
    user: str
    view: int
    workspace: str | None
    now: int
    pid: int
    workload: str | None
    place: Place | None = None
    selector: int = 0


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
    pid: int = 0  # of its first process
    overdue: bool = False  # `require_sdk` has caught it
    adopted: bool = False  # by the daemon, with nobody asking
    admitted: bool = False  # its name is vouched for, so `ungoverned` has no say over it
    place: Place | None = None
    is_container: bool = False  # whatever enters its container joins it

    @property
    def id(self) -> str:
        return self.lineage[-1]

    def bound_by(self, binding: Binding) -> Self:
        if any(binding._replace(holder=each.holder) == each for each in self.bindings):
            return self
        if len(self.bindings) == abi.MAX_BINDINGS:
            raise ForbiddenError(f"at most {abi.MAX_BINDINGS} profiles may bind one agent")
        return msgspec.structs.replace(self, bindings=(*self.bindings, binding))

    def info(self, pids: list[int], **more: Any) -> AgentInfo:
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
            wrapped=self.wrapped,
            evidence=self.evidence,
            state=self.state,
            profiles=list(dict.fromkeys(binding.profile for binding in self.bindings)),
            name=self.registrations[0].name if self.registrations else None,
            registrations=[msgspec.json.encode(each).decode() for each in self.registrations],
            workload=self.workload,
            node=self.place.node if self.place else None,
            **shown(self.place),
            **more,
        )


def derive(
    request: Enrolment,
    origin: Origin,
    parent: Instance | None,
    clock: float,
    identity: str | None = None,
) -> Instance:
    """The instance that a request makes. A sub-agent keeps all that binds its parent."""
    identity = identity or ("assigned" if origin.owner == 0 and not parent else "claimed")
    if identity != "proven" and not _ID.fullmatch(request.id):
        raise InputError("an ID must be 1 to 128 letters, digits, '_', '.' or '-'")
    own = Binding(request.profile, origin.workspace, origin.number, origin.selector)
    root = Instance(
        number=origin.number,
        name=origin.name,
        identity=identity,
        profile=request.profile,
        team=request.team,
        owner=0 if identity == "assigned" else origin.owner,
        user=origin.user,
        view=origin.view,
        workspace=origin.workspace,
        started=origin.now,
        deadline=clock + request.timeout if request.timeout else None,
        lineage=(f"{request.id}@{origin.user}" if identity == "claimed" else request.id,),
        ancestors=(),
        numbers=(origin.number,),
        bindings=(own,),
        workload=origin.workload,
        place=origin.place,
        pid=origin.pid,
        admitted=parent.admitted if parent else identity == "assigned",
    )
    if not parent:
        return root
    if len(parent.ancestors) == MAX_DEPTH:
        raise ForbiddenError(f"sub-agents nest at most {MAX_DEPTH} deep")
    if request.team not in (None, parent.team) and parent.team:
        raise ForbiddenError(f"a sub-agent stays in its parent's team, {parent.team}")
    id = request.id if identity == "proven" else f"{parent.id}/{request.id}"
    return msgspec.structs.replace(
        root,
        team=parent.team or request.team,
        owner=parent.owner,
        user=parent.user,
        view=parent.view,
        lineage=(*parent.lineage, id),
        ancestors=(*parent.ancestors, parent.name),
        numbers=(*parent.numbers, origin.number),
        bindings=parent.bound_by(own).bindings,
    )


def renamed(instance: Instance, depth: int, id: str) -> Instance:
    """Its lineage once the ancestor at that depth, or itself, has a new ID."""
    old = instance.lineage[depth]
    below = (
        id + each.removeprefix(old) if each.startswith(f"{old}/") else each
        for each in instance.lineage[depth + 1 :]
    )
    return msgspec.structs.replace(instance, lineage=(*instance.lineage[:depth], id, *below))
