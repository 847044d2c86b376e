"""The signature files: what they may say, and how they add up."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import ValidationError

from ebpf_agent.errors import InputError
from ebpf_agent.policy import globs, hosts, schema
from ebpf_agent.policy.document import MAX_SIZE, Document
from ebpf_agent.policy.fields import Many, Name, Section, choice, scalar

_BUILT_IN = Path(__file__).with_suffix(".yaml")
_KINDS = "agent", "sdk", "client", "mcp-server"
_NAME = r"(?!\.\.?(/|$))(?!.*\*\*)[^/\0]{1,31}"  # the kernel reads no more of a directory's name


def _like(pattern: str, expected: str) -> object:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {expected}")
        return text

    return scalar(check)


def _program(text: str) -> str:
    if globs.parse(text).base is not globs.Base.ROOT:
        raise ValueError(f"{text!r} must start with / or **/")
    return text


_FileName = Annotated[str, _like(r"(?!\.\.?$)(?!.*\*\*)[^/\0]{1,255}", "a file's name")]
_Tail = Annotated[
    str, _like(rf"{_NAME}(/{_NAME}){{0,3}}", "1 to 4 names of up to 31 bytes, like .config/bot")
]
_Module = Annotated[str, _like(r"\w{1,31}(\.\w{1,31})?", "a package's import name, like bot.core")]
_Package = Annotated[str, _like(rf"(@{_NAME}/)?{_NAME}", "a package's name, like @acme/bot")]
_Variable = Annotated[str, _like(r"\w{1,100}", "a variable's name")]
_Socket = Annotated[str, _like(r"/[^*?\0]*\*[^*?\0]*", "a path with one * for the ID")]
_Host = Annotated[str, scalar(hosts.parse_glob)]


class Signature(Section):
    kind: Annotated[str, choice("kind", {kind: kind for kind in _KINDS})] = "agent"
    programs: Many[Annotated[str, scalar(_program)]] = ()
    commands: Many[_FileName] = ()
    python: Many[_Module] = ()
    node: Many[_Package] = ()
    directories: Many[_Tail] = ()
    state: Many[_Tail] = ()
    markers: Many[_Variable] = ()
    hosts: Many[_Host] = ()
    id_variables: Many[_Variable] = ()
    id_sockets: Many[_Socket] = ()


class Signatures(Section):
    agents: dict[Name, Signature] = {}  # noqa: RUF012 (pydantic copies it)
    llm_hosts: Many[_Host] = ()
    llm_endpoints: Many[Annotated[hosts.Endpoint, scalar(hosts.parse_endpoint)]] = ()
    llm_requests: Many[Annotated[str, _like(r"[!-)+->@-~]{1,100}", "the end of a path")]] = ()
    interpreters: Many[_FileName] = ()
    shells: Many[_FileName] = ()
    launchers: Many[_FileName] = ()


def load(files: Iterable[str | Path] = ()) -> Signatures:
    """The built-in signatures and those of the files, whose new agents come first."""
    total = _built_in()
    for more in map(_read, map(Path, files)):
        agents = {name: each for name, each in more.agents.items() if name not in total.agents}
        for name, each in total.agents.items():
            agents[name] = _joined(each, more.agents[name]) if name in more.agents else each
        total = _joined(total, more).model_copy(update={"agents": agents})
    return total


def known_programs(files: Iterable[str | Path] = ()) -> dict[str, tuple[str, ...]]:
    """Globs of the programs and scripts that are certainly an agent, by its name."""
    agents = load(files).agents.items()
    return {name: each.programs for name, each in agents if each.programs and each.kind == "agent"}


def _joined[S: (Signature, Signatures)](first: S, second: S) -> S:
    lists = {key: old + getattr(second, key) for key, old in first if isinstance(old, tuple)}
    return first.model_copy(update=lists)


@cache
def _built_in() -> Signatures:
    return _read(_BUILT_IN)


def _read(path: Path) -> Signatures:
    try:
        with path.open("rb") as file:
            document = Document(str(path), file.read(MAX_SIZE + 1))
    except OSError as error:
        raise InputError(f"{path}: can't read the signatures: {error.strerror}") from None
    try:
        return Signatures.model_validate(document.root)
    except ValidationError as error:
        cause, location = schema._explain(error.errors(include_input=False)[0])
        raise document.error(cause, *location) from None
