"""What a policy file may say of a decider."""

import re
from typing import Annotated

from pydantic import Field

from ebpf_agent.policy import addresses
from ebpf_agent.policy.fields import Name, Seconds, Section, Some, Text, choice, scalar

_KINDS = "agentguard", "assembly", "human"


def _decider_address(text: str) -> str:
    if not re.fullmatch(r"unix:\S+|[^\s/]+:[0-9]+", text):
        raise ValueError(f"{text!r} is not HOST:PORT or unix:PATH")
    if not text.startswith("unix:"):
        addresses.parse_port(text.rpartition(":")[2])
    return text


class Approvers(Section):
    """Who may approve, beside root."""

    owner: bool = False
    users: Some[Text] = ()
    groups: Some[Text] = ()


class Tls(Section):
    ca_file: Text | None = None
    cert_file: Text | None = None
    key_file: Text | None = None
    server_name: Text | None = None


class Decider(Section):
    kind: Annotated[str, choice("kind of decider", {kind: kind for kind in _KINDS})]
    address: Annotated[str, scalar(_decider_address)] = ""
    timeout: Seconds = Field(default=2.0, gt=0)
    cache: Seconds = 0.0
    retries: int = Field(default=2, ge=0, le=10)
    tls: Tls | None = None
    token_file: Text | None = None

    # human
    approvers: Approvers = Approvers(owner=True)
    notify: Text | None = None

    # assembly
    org: Name | None = None
    team: Name | None = None
    approval_timeout: Seconds = 300.0
    relay: Annotated[str, scalar(_decider_address)] | None = None


HUMAN = Decider.model_validate({"kind": "human", "timeout": "5m"})
