"""What a policy file may say of a decider."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from ebpf_agent.policy import addresses
from ebpf_agent.policy.fields import (
    KeyFaultError,
    Name,
    Seconds,
    Section,
    Some,
    Text,
    choice,
    scalar,
)

MAX_BATCH = 100


class _Kind(NamedTuple):
    needs: str | None
    takes: str
    defaults: dict[str, object]


_MACHINE = "cache on_error"
_SERVER = f"{_MACHINE} retries tls token_file"
_KINDS = {
    "cedar": _Kind("policy", f"{_MACHINE} entities", {}),
    "agentguard": _Kind("address", f"{_SERVER} concurrency context entities", {"concurrency": 64}),
    "agentguard-http": _Kind(
        "address",
        f"{_SERVER} concurrency batch context entities",
        {"concurrency": 4, "batch": MAX_BATCH},  # its server refuses a fifth request
    ),
    "authzen": _Kind(
        "address",
        f"{_SERVER} concurrency batch",
        {"concurrency": 16, "batch": 50},  # the most that Cerbos takes
    ),
    "command": _Kind("command", f"{_MACHINE} retries token_file concurrency", {"concurrency": 16}),
    "assembly": _Kind("address", f"{_SERVER} org team approval_timeout relay", {}),
    "human": _Kind(None, "approvers notify tls token_file", {"timeout": 300.0}),
}
_URL = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]+))?(/[\w.~%/-]*)?", re.ASCII)


def _words(noun: str, *words: str) -> object:
    return choice(noun, {word: word for word in words})


def _socket_address(text: str) -> str:
    if not re.fullmatch(r"unix:[^\s\0]+|(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):[0-9]+", text, re.ASCII):
        raise ValueError(f"{text!r} is not HOST:PORT or unix:PATH")
    if not text.startswith("unix:"):
        addresses.parse_port(text.rpartition(":")[2])
        urlsplit(f"//{text}")  # checks what is in brackets
    return text


def _address(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        return _socket_address(text)
    if not (url := _URL.fullmatch(text)):
        # It is not quoted, as it may hold a password.
        raise ValueError("expected http[s]://HOST[:PORT][/PATH], with no user, query or fragment")
    if url[1]:
        addresses.parse_port(url[1])
    urlsplit(text)
    return text.rstrip("/")


def _webhook(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]\S*", text):
        raise ValueError("expected a URL that starts with https:// or http://")
    return text


def _file(text: str, info: ValidationInfo) -> str:
    """A name may be relative only if the validation has a directory as its context."""
    path = Path(info.context or "", text)
    if not text or "\0" in text or text.startswith("~") or not path.is_absolute():
        raise ValueError(f"{text!r} is not the name of a file; give its absolute path")
    return str(path)


def _command(words: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    if any("\0" in word for word in words):
        raise ValueError("a command can't hold a NUL")
    return _file(words[0], info), *words[1:]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


FileName = Annotated[Text, AfterValidator(_file)]


class Approvers(Section):
    """Who may approve, beside root."""

    owner: bool = False
    users: Some[Text] = ()
    groups: Some[Text] = ()


class Tls(Section):
    ca_file: FileName | None = None
    cert_file: FileName | None = None
    key_file: FileName | None = None
    server_name: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.cert_file) != bool(self.key_file):
            key = "cert_file" if self.cert_file else "key_file"
            raise KeyFaultError(key, "mutual TLS needs both cert_file and key_file")
        return self


class Decider(Section):
    kind: Annotated[str, _words("kind of decider", *_KINDS)]
    address: Annotated[str, scalar(_address)] = ""
    timeout: Seconds = Field(default=2.0, gt=0, allow_inf_nan=False)
    cache: Seconds = 0.0
    retries: int = Field(default=2, ge=0, le=10)
    on_error: Annotated[str, _words("on_error action", "flag", "deny", "human")] = "flag"
    tls: Tls | None = None
    token_file: FileName | None = None
    concurrency: int = Field(default=1, ge=1, le=1024)
    batch: int = Field(default=1, ge=1, le=MAX_BATCH)
    context: Annotated[str, _words("shape of context", "flat", "nested")] = "flat"
    entities: FileName | None = None

    # cedar
    policy: FileName = ""

    # command
    command: Annotated[Some[Text], AfterValidator(_command)] = ()

    # human
    approvers: Approvers = Approvers(owner=True)
    notify: Annotated[str, scalar(_webhook)] | None = None

    # assembly
    org: Name | None = None
    team: Name | None = None
    approval_timeout: Seconds = 300.0
    relay: Annotated[str, scalar(_socket_address)] | None = None

    @model_validator(mode="after")
    def _fit_to_kind(self) -> Self:
        kind, given = _KINDS[self.kind], self.model_fields_set
        known = [*filter(None, [kind.needs]), "timeout", *kind.takes.split()]
        if strays := sorted(given - {"kind", *known}):
            cause = f"{strays[0]!r} does not go with the kind {self.kind}"
            raise KeyFaultError(strays[0], f"{cause}, which takes {', '.join(known)}")
        if kind.needs and kind.needs not in given:
            raise KeyFaultError("kind", f"the kind {self.kind} needs {kind.needs!r}")
        if self.address:
            self._check_address()
        defaults = {key: value for key, value in kind.defaults.items() if key not in given}
        if self.address.startswith("https://") and not self.tls:
            defaults["tls"] = Tls()
        vars(self).update(defaults)  # the model is frozen
        return self

    def _check_address(self) -> None:
        url = _URL.fullmatch(self.address)
        is_unix = self.address.startswith("unix:")
        if url and self.kind == "assembly":
            raise KeyFaultError("address", "a gateway's address is HOST:PORT or unix:PATH")
        if url and self.kind == "agentguard" and (url[2] or not url[1]):
            raise KeyFaultError("address", "a gRPC address has a port and no path")
        if url and self.tls and self.address.startswith("http://"):
            raise KeyFaultError("tls", "an http:// address has no TLS; write https://")
        if is_unix and self.tls and self.kind in ("agentguard-http", "authzen"):
            raise KeyFaultError("tls", "HTTP on a Unix socket has no TLS")
        is_local = is_unix or _is_loopback(self.address.rpartition(":")[0])
        if self.token_file and not (url or self.tls or is_local):
            cause = "the token would cross the network unencrypted; add tls"
            if self.kind != "assembly":
                cause += f", or write the address as http://{self.address} if you mean that"
            raise KeyFaultError("token_file", cause)


HUMAN = Decider.model_validate({"kind": "human"})
