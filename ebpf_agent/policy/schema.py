"""What a policy file may say."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from ebpf_agent.abi import Action, Mode, Op
from ebpf_agent.durations import parse_duration
from ebpf_agent.policy import addresses, globs, hosts
from ebpf_agent.policy.document import Document

T = TypeVar("T")

ACTIONS = {action.name.lower().replace("_", "-"): action for action in Action}
_LATER = "is not supported by this version of ebpf-agent"


class _KeyFaultError(ValueError):
    """A fault of a mapping that is best shown at one of its keys."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def suggest(word: str, known: Iterable[str]) -> str:
    """End a message about an unknown word."""
    known = list(known)
    if nearest := difflib.get_close_matches(word[:128].lower(), known, n=1, cutoff=0.5):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of {', '.join(known[:20])}" if known else "there are none"


def _scalar(parse: Callable[[str], object]) -> PlainValidator:
    def validate(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError("a value is missing" if value is None else "expected a single value")
        return parse(value)

    return PlainValidator(validate)


def _choice(noun: str, choices: Mapping[str, object], later: str = "") -> PlainValidator:
    def choose(text: str) -> object:
        word = text.strip().lower().replace("_", "-")
        if later and word == later:
            raise ValueError(f"the {noun} {word!r} {_LATER}")
        if word not in choices:
            raise ValueError(f"{text!r} is no {noun}; expected one of {', '.join(choices)}")
        return choices[word]

    return _scalar(choose)


def _actions(noun: str, *excluded: Action) -> PlainValidator:
    return _choice(noun, {word: a for word, a in ACTIONS.items() if a not in excluded}, "ask")


def _ops(noun: str, *ops: Op) -> PlainValidator:
    return _choice(noun, {op.name.lower(): op for op in ops})


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", text):
        raise ValueError(f"{text!r} is not a name: up to 128 letters, digits and _.-")
    return text


def _version(text: str) -> int:
    if text not in ("1", "1.0"):
        raise ValueError(f"version {text!r} {_LATER}; write version: 1")
    return 1


def _caller(text: str) -> globs.Glob:
    glob = globs.parse(text)
    if glob.base is globs.Base.WORKSPACE:
        raise ValueError("a calling program can't be named by ${workspace}; give its full path")
    return glob


def _socket(text: str) -> globs.Glob | str:
    return globs.check_text(text) if text.startswith("@") else globs.parse(text)


def _decider_address(text: str) -> str:
    if not re.fullmatch(r"unix:\S+|[^\s/]+:[0-9]+", text):
        raise ValueError(f"{text!r} is not HOST:PORT or unix:PATH")
    if not text.startswith("unix:"):
        addresses.parse_port(text.rpartition(":")[2])
    return text


def _seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _filled(values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("an empty list matches nothing; give a value or remove the key")
    return values


Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Some = Annotated[Many[T], AfterValidator(_filled)]
Name = Annotated[str, _scalar(_name)]
PathGlob = Annotated[globs.Glob, _scalar(globs.parse)]
Caller = Annotated[globs.Glob, _scalar(_caller)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
DefaultAction = Annotated[Action, _actions("default action", Action.REVIEW)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    later: ClassVar[tuple[str, ...]] = ()  # keys that the design has and the code does not
    may_be_blank: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        fields = cls.model_fields
        for key, value in data.items():
            if key in cls.later:
                raise _KeyFaultError(key, f"{key!r} {_LATER}")
            if key not in fields:
                raise _KeyFaultError(key, f"unknown key {key!r}; {suggest(key, fields)}")
            # Dropping a condition that was left blank would widen its rule.
            if value is None and key not in cls.may_be_blank:
                raise _KeyFaultError(key, f"{key!r} has no value")
        return {key: value for key, value in data.items() if value is not None}


class Exec(_Section):
    program: Some[PathGlob] = (globs.parse("/**"),)
    args: Many[Annotated[str, _scalar(globs.check_text)]] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.args and "program" not in self.model_fields_set:
            raise ValueError("exec needs program or args")
        if len(self.args) > 255:
            raise _KeyFaultError("args", "args are over the limit of 255")
        return self


class File(_Section):
    path: Some[PathGlob]
    access: Annotated[
        Some[Annotated[Op, _ops("kind of access", Op.READ, Op.WRITE)]],
        AfterValidator(lambda ops: tuple(sorted(set(ops)))),
    ] = (Op.READ, Op.WRITE)


class Peer(_Section):
    address: Some[Annotated[addresses.Network, _scalar(addresses.parse_network)]] = ()
    host: Some[Annotated[str, _scalar(hosts.parse_glob)]] = ()
    port: Some[Annotated[int, _scalar(addresses.parse_port)]] = ()
    socket: Some[Annotated[globs.Glob | str, _scalar(_socket)]] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.address or self.host or self.port or self.socket):
            raise ValueError("expected address, port or socket, or, for connect, host")
        if self.socket and (self.address or self.host or self.port):
            raise _KeyFaultError("socket", "a socket has no address, host or port; write two rules")
        return self


class Rule(_Section):
    later = ("mark", "when_marked")
    may_be_blank = ("reason",)

    id: Name
    exec: Exec | None = None
    file: File | None = None
    connect: Peer | None = None
    listen: Peer | None = None
    by_program: Some[Caller] = ()
    except_program: Some[Caller] = ()
    action: Annotated[Action, _actions("action")]
    reason: Annotated[str, _scalar(lambda text: " ".join(text.split()))] = ""
    decider: Name | None = None
    on_deny: Annotated[
        Action, _actions("on_deny action", Action.ALLOW, Action.REVIEW, Action.DENY)
    ] = Action.KILL

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_fields_set
        if len(given & {"exec", "file", "connect", "listen"}) != 1:
            raise ValueError("a rule needs exactly one of exec, file, connect and listen")
        if self.listen and self.listen.host:
            raise _KeyFaultError("listen", "a listener has no host; give its address or port")
        if self.id.startswith("default."):
            raise _KeyFaultError("id", "ids that start with 'default.' are kept for defaults")
        if self.by_program and self.except_program:
            raise _KeyFaultError("except_program", "give by_program or except_program, not both")
        if self.action is Action.REVIEW and not self.decider:
            raise _KeyFaultError("action", "review needs a decider")
        for key in "decider", "on_deny":
            if key in given and self.action is not Action.REVIEW:
                raise _KeyFaultError(key, f"{key} goes only with the action review")
        return self


class Defaults(_Section):
    exec: DefaultAction = Action.ALLOW
    file: DefaultAction = Action.ALLOW
    connect: DefaultAction = Action.ALLOW
    listen: DefaultAction = Action.ALLOW
    socket: DefaultAction = Action.ALLOW


Recorded = Annotated[Op, _ops("operation", Op.EXEC, Op.READ, Op.WRITE, Op.CONNECT, Op.LISTEN)]


class Profile(_Section):
    later = ("run_by", "require_sdk")
    may_be_blank = ("rules", "default", "without")

    mode: Annotated[Mode, _choice("mode", {m.name.lower(): m for m in Mode})] = Mode.ENFORCE
    extends: Many[Name] = ()
    without: Many[Name] = ()
    record: Many[Recorded] | None = None
    rules: Many[Rule] = ()
    default: Defaults = Defaults()


class Decider(_Section):
    later = ("tls", "token_file", "entities", "on_error")

    kind: Annotated[Literal["agentguard"], _choice("supported kind", {"agentguard": "agentguard"})]
    address: Annotated[str, _scalar(_decider_address)]
    timeout: Seconds = Field(default=2.0, gt=0)
    cache: Seconds = 0.0


class PolicyFile(_Section):
    later = ("agents", "ungoverned")
    may_be_blank = ("profiles", "deciders", "proxies")

    version: Annotated[int, _scalar(_version)]
    profiles: dict[Name, Profile] = {}
    deciders: dict[Name, Decider] = {}
    proxies: Many[Annotated[hosts.Endpoint, _scalar(hosts.parse_endpoint)]] = ()


def validate(document: Document) -> PolicyFile:
    """Check a document, and report the first fault in it."""
    try:
        return PolicyFile.model_validate(document.root)
    except ValidationError as error:
        faults = [_explain(fault) for fault in error.errors(include_input=False)]
    cause, location = min(faults, key=lambda fault: document.line(*fault[1]))
    raise document.error(cause, *location)


def _explain(fault: Mapping[str, Any]) -> tuple[str, tuple[str | int, ...]]:
    location = fault["loc"]
    key = next((step for step in reversed(location) if isinstance(step, str)), "the policy")
    if error := fault.get("ctx", {}).get("error"):
        return str(error), (*location, error.key) if isinstance(error, _KeyFaultError) else location
    if fault["type"] == "missing":
        return f"{key!r} is missing", location
    if fault["type"] in ("model_type", "dict_type"):
        return f"expected keys and values in {key}", location
    return f"{key}: {fault['msg'].lower()}", location
