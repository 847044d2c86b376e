"""What a policy file may say of who the agents are, and of those that nobody registered."""

import pwd
import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from ebpf_agent.policy import globs, hosts
from ebpf_agent.policy.fields import (
    KeyFaultError,
    Many,
    Name,
    Seconds,
    Section,
    Some,
    Text,
    choice,
    scalar,
)

_REGISTRATION_KEYS = frozenset(("did", "name", "team"))
_POD_KEYS = frozenset(("namespace", "service_account", "pod_labels", "container", "image"))


def _words(*words: str) -> dict[str, str]:
    return {word: word for word in words}


def _program(text: str) -> globs.Glob:
    glob = globs.parse(text)
    if glob.base is globs.Base.WORKSPACE:
        raise ValueError("this program can't be named by ${workspace}; give its full path")
    return glob


def _uid(text: str) -> int:
    if re.fullmatch("[0-9]{1,10}", text) and int(text) < 2**32:
        return int(text)
    try:
        return pwd.getpwnam(text).pw_uid
    except KeyError, ValueError:
        raise ValueError(f"this host has no user {text!r}; add the user, or give a uid") from None


def _unit(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9:_.@\\*?-]{1,255}", text) or "**" in text:
        raise ValueError(f"{text!r} is not a unit's name, like bot.service or bot@*.service")
    return text if text.endswith((".service", ".scope", ".slice")) else f"{text}.service"


def _cgroup(text: str) -> globs.Glob:
    """A cgroup takes in those below it."""
    if not text.startswith(("/", "**")):
        raise ValueError(f"{text!r} must start with / or **/, as in /proc/PID/cgroup")
    return globs.parse(f"{text.removeprefix('/sys/fs/cgroup').rstrip('/')}/**")


def _did(text: str) -> str:
    if not re.fullmatch("did:key:z[1-9A-HJ-NP-Za-km-z]{1,128}", text):
        raise ValueError(f"{text!r} is not a whole DID, which starts with did:key:z")
    return text


Program = Annotated[globs.Glob, scalar(_program)]
User = Annotated[int, scalar(_uid)]
TextGlob = Annotated[str, scalar(globs.check_text)]


class Match(Section):
    """Every key that is given must match, by any of its values."""

    program: Some[Program] = ()
    user: Some[User] = ()
    unit: Some[Annotated[str, scalar(_unit)]] = ()
    cgroup: Some[Annotated[globs.Glob, scalar(_cgroup)]] = ()
    # Of a registration with Agent Assembly.
    did: Some[Annotated[str, scalar(_did)]] = ()
    name: Some[TextGlob] = ()
    team: Some[TextGlob] = ()
    # Of a container in a Kubernetes pod.
    namespace: Some[TextGlob] = ()
    service_account: Some[TextGlob] = ()
    pod_labels: dict[str, Some[TextGlob]] | None = None
    container: Some[TextGlob] = ()
    image: Some[TextGlob] = ()

    @property
    def needs_pod(self) -> bool:
        return not _POD_KEYS.isdisjoint(self.model_fields_set)

    @property
    def needs_registration(self) -> bool:
        return not _REGISTRATION_KEYS.isdisjoint(self.model_fields_set)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model_fields_set:
            keys = ", ".join(type(self).model_fields)
            raise ValueError(f"an empty match would take in every process; give one of {keys}")
        if self.pod_labels == {}:
            raise KeyFaultError("pod_labels", "no labels would take in every pod; give one")
        if self.needs_pod and (others := sorted(self.model_fields_set - _POD_KEYS)):
            raise KeyFaultError(
                others[0],
                f"{others[0]!r} can't go with a pod's keys, which take in whole containers; "
                "give it a selector of its own",
            )
        return self


class Sidecar(Section):
    """Containers to leave out. Labels are no key, or a pod's author could opt out with one."""

    namespace: Some[TextGlob] = ()
    container: Some[TextGlob] = ()
    image: Some[TextGlob] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("this would leave out everything; give namespace, container or image")
        return self


class Selector(Section):
    id: Name
    profile: Name = "baseline"
    team: Name | None = None
    match: Match
    sidecars: Many[Sidecar] = Field(default=(), alias="except")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sidecars and not self.match.needs_pod:
            raise KeyFaultError("except", "except goes only with a match by a pod's keys")
        return self


class RunBy(Section):
    users: Some[Text] = ()
    groups: Some[Text] = ()


class RequireSdk(Section):
    within: Seconds = Field(default=30.0, gt=0)
    action: Annotated[str, choice("action", _words("flag", "kill-agent"))] = "flag"


class Ungoverned(Section):
    action: Annotated[str, choice("action", _words("inventory", "flag", "govern", "kill"))] = "flag"
    profile: Name = "baseline"
    llm_endpoints: Many[Annotated[hosts.Endpoint, scalar(hosts.parse_endpoint)]] = ()
    ignore: Many[Match] = ()
    signatures: Many[Text] = ()  # files that extend the built-in one

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "profile" in self.model_fields_set and self.action != "govern":
            raise KeyFaultError("profile", "profile goes only with the action govern")
        if any(match.needs_registration for match in self.ignore):
            raise KeyFaultError("ignore", "an agent with a did, name or team is registered already")
        if any(match.needs_pod for match in self.ignore):
            raise KeyFaultError(
                "ignore", "a pod's keys can't be ignored; register those pods with a selector"
            )
        return self
