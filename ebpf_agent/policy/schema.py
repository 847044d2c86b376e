"""What a policy file may say."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, ValidationError, model_validator

from ebpf_agent.abi import Action, Mode, Op
from ebpf_agent.policy import addresses, globs, hosts
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.policy.document import Document
from ebpf_agent.policy.fields import KeyFaultError, Many, Name, Section, Some, choice, scalar
from ebpf_agent.policy.identity_schema import Program, RequireSdk, RunBy, Selector, Ungoverned

ACTIONS = {action.name.lower().replace("_", "-"): action for action in Action}


def _actions(noun: str, *excluded: Action) -> PlainValidator:
    return choice(noun, {word: a for word, a in ACTIONS.items() if a not in excluded})


def _ops(noun: str, *ops: Op) -> PlainValidator:
    return choice(noun, {op.name.lower(): op for op in ops})


def _version(text: str) -> int:
    if text not in ("1", "1.0"):
        raise ValueError(
            f"version {text!r} is not supported by this version of ebpf-agent; write version: 1"
        )
    return 1


def _socket(text: str) -> globs.Glob | str:
    return globs.check_text(text) if text.startswith("@") else globs.parse(text)


PathGlob = Annotated[globs.Glob, scalar(globs.parse)]
DefaultAction = Annotated[Action, _actions("default action", Action.REVIEW)]


class Exec(Section):
    program: Some[PathGlob] = (globs.parse("/**"),)
    args: Many[Annotated[str, scalar(globs.check_text)]] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.args and "program" not in self.model_fields_set:
            raise ValueError("exec needs program or args")
        if len(self.args) > 255:
            raise KeyFaultError("args", "args are over the limit of 255")
        return self


class File(Section):
    path: Some[PathGlob]
    access: Annotated[
        Some[Annotated[Op, _ops("kind of access", Op.READ, Op.WRITE)]],
        AfterValidator(lambda ops: tuple(sorted(set(ops)))),
    ] = (Op.READ, Op.WRITE)


class Peer(Section):
    address: Some[Annotated[addresses.Network, scalar(addresses.parse_network)]] = ()
    host: Some[Annotated[str, scalar(hosts.parse_glob)]] = ()
    port: Some[Annotated[int, scalar(addresses.parse_port)]] = ()
    socket: Some[Annotated[globs.Glob | str, scalar(_socket)]] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.address or self.host or self.port or self.socket):
            raise ValueError("expected address, port or socket, or, for connect, host")
        if self.socket and (self.address or self.host or self.port):
            raise KeyFaultError("socket", "a socket has no address, host or port; write two rules")
        return self


class Rule(Section):
    may_be_blank = ("reason",)

    id: Name
    exec: Exec | None = None
    file: File | None = None
    connect: Peer | None = None
    listen: Peer | None = None
    by_program: Some[Program] = ()
    except_program: Some[Program] = ()
    action: Annotated[Action, _actions("action")]
    reason: Annotated[str, scalar(lambda text: " ".join(text.split()))] = ""
    mark: Name | None = None
    when_marked: Some[Name] = ()
    decider: Name | None = None
    on_deny: Annotated[
        Action, _actions("on_deny action", Action.ALLOW, Action.REVIEW, Action.ASK, Action.DENY)
    ] = Action.KILL

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_fields_set
        if len(given & {"exec", "file", "connect", "listen"}) != 1:
            raise ValueError("a rule needs exactly one of exec, file, connect and listen")
        if self.listen and self.listen.host:
            raise KeyFaultError("listen", "a listener has no host; give its address or port")
        if self.id.startswith("default."):
            raise KeyFaultError("id", "ids that start with 'default.' are kept for defaults")
        if self.by_program and self.except_program:
            raise KeyFaultError("except_program", "give by_program or except_program, not both")
        if self.action is Action.REVIEW and not self.decider:
            raise KeyFaultError("action", "review needs a decider")
        if self.decider and self.action not in (Action.REVIEW, Action.ASK):
            raise KeyFaultError("decider", "decider goes only with the actions ask and review")
        if "on_deny" in given and self.action is not Action.REVIEW:
            raise KeyFaultError("on_deny", "on_deny goes only with the action review")
        if self.mark and self.action >= Action.DENY:
            raise KeyFaultError("mark", "a refused operation sets no mark; remove it, or allow")
        return self


class Defaults(Section):
    exec: DefaultAction = Action.ALLOW
    file: DefaultAction = Action.ALLOW
    connect: DefaultAction = Action.ALLOW
    listen: DefaultAction = Action.ALLOW
    socket: DefaultAction = Action.ALLOW


Recorded = Annotated[Op, _ops("operation", Op.EXEC, Op.READ, Op.WRITE, Op.CONNECT, Op.LISTEN)]


class Profile(Section):
    may_be_blank = ("rules", "default", "without")

    mode: Annotated[Mode, choice("mode", {m.name.lower(): m for m in Mode})] = Mode.ENFORCE
    extends: Many[Name] = ()
    without: Many[Name] = ()
    record: Many[Recorded] | None = None
    rules: Many[Rule] = ()
    default: Defaults = Defaults()
    run_by: RunBy | None = None
    require_sdk: RequireSdk | None = None


class PolicyFile(Section):
    may_be_blank = ("profiles", "deciders", "proxies", "agents", "ungoverned")

    version: Annotated[int, scalar(_version)]
    profiles: dict[Name, Profile] = Field(default_factory=dict)
    deciders: dict[Name, Decider] = Field(default_factory=dict)
    proxies: Many[Annotated[hosts.Endpoint, scalar(hosts.parse_endpoint)]] = ()
    agents: Many[Selector] = ()
    ungoverned: Ungoverned = Ungoverned()


def validate(document: Document) -> PolicyFile:
    """Check a document, and report the first fault in it."""
    try:
        return PolicyFile.model_validate(
            document.root, context=Path(document.file).absolute().parent
        )
    except ValidationError as error:
        faults = [_explain(fault) for fault in error.errors(include_input=False)]
    cause, location = min(faults, key=lambda fault: document.line(*fault[1]))
    raise document.error(cause, *location)


def _explain(fault: Mapping[str, Any]) -> tuple[str, tuple[str | int, ...]]:
    location = fault["loc"]
    key = next((step for step in reversed(location) if isinstance(step, str)), "the policy")
    if error := fault.get("ctx", {}).get("error"):
        return str(error), (*location, error.key) if isinstance(error, KeyFaultError) else location
    if fault["type"] == "missing":
        return f"{key!r} is missing", location
    if fault["type"] in ("model_type", "dict_type"):
        return f"expected keys and values in {key}", location
    return f"{key}: {fault['msg'].lower()}", location
