"""One question to the policy and its answer, whichever protocol carries them."""

from typing import Any

import msgspec
from msgspec import Struct

from ebpf_agent.errors import InputError

MAX_BYTES = 4 << 20  # of a request
MAX_DEPTH = 32  # of a context or of properties

Record = dict[str, Any]


class Party(Struct, omit_defaults=True):
    """A subject or a resource."""

    type: str
    id: str
    properties: Record | None = None


class Action(Struct, omit_defaults=True):
    name: str = ""  # AuthZEN's
    id: str = ""  # agentguard's
    properties: Record | None = None


class Query(Struct):
    subject: Party
    action: Action
    resource: Party
    context: Record | None = None
    entities: list[Record] | None = None


class Decision(Struct):
    allowed: bool
    reason: str = ""
    policies: list[str] = []  # those that decided
    failed: bool = False


def decode[T](text: str | bytes, shape: type[T], name: str) -> T:
    try:
        return msgspec.json.decode(text, type=shape)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: {error}") from error


def to_cedar(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Cedar has no null, which is left out, and no number but a Long: others become strings."""
    if isinstance(value, str):
        return value
    if depth < 0:
        raise InputError(f"a value is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: to_cedar(item, depth - 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [to_cedar(item, depth - 1) for item in value if item is not None]
    if isinstance(value, bool):
        return value
    return int(value) if -(2**63) <= value < 2**63 and value == int(value) else str(value)
