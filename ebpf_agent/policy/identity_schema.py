"""What a policy file may say of who the agents are, and of those that nobody registered."""

from typing import Annotated, Self

from pydantic import model_validator

from ebpf_agent.policy import globs, hosts
from ebpf_agent.policy.fields import KeyFaultError, Many, Name, Section, Some, Text, choice, scalar

_ACTIONS = "inventory", "flag", "govern", "kill"


def _program(text: str) -> globs.Glob:
    glob = globs.parse(text)
    if glob.base is globs.Base.WORKSPACE:
        raise ValueError("this program can't be named by ${workspace}; give its full path")
    return glob


Program = Annotated[globs.Glob, scalar(_program)]


class Match(Section):
    """Every key that is given must match, by any of its values."""

    program: Some[Program] = ()
    user: Some[Text] = ()
    unit: Some[Text] = ()
    cgroup: Some[Text] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model_fields_set:
            raise ValueError(f"an empty match would take in every process; give {_keys(self)}")
        return self


def _keys(section: Section) -> str:
    return ", ".join(type(section).model_fields)


class Ungoverned(Section):
    action: Annotated[str, choice("action", {word: word for word in _ACTIONS})] = "flag"
    profile: Name = "baseline"
    llm_endpoints: Many[Annotated[hosts.Endpoint, scalar(hosts.parse_endpoint)]] = ()
    ignore: Many[Match] = ()
    signatures: Many[Text] = ()  # files that extend the built-in one

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "profile" in self.model_fields_set and self.action != "govern":
            raise KeyFaultError("profile", "profile goes only with the action govern")
        return self
