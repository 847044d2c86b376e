"""A question in the terms that Cedar, agentguard and AuthZEN share."""

import shlex
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from ebpf_agent.deciders import files
from ebpf_agent.deciders.question import Question
from ebpf_agent.errors import InputError

MAX_ENTITIES = 240  # `policy serve` takes 256, and a lineage adds up to 11

_ACTIONS_AND_RESOURCES = {
    "exec": ("ToolCall::exec", "Program"),
    "read": ("ToolCall::file_read", "File"),
    "write": ("ToolCall::file_write", "File"),
    "connect": ("ToolCall::connect", "Host"),
    "listen": ("ToolCall::connect", "Host"),
}


def parties(question: Question) -> dict[str, dict[str, Any]]:
    action, resource = _ACTIONS_AND_RESOURCES[question.op]
    return {
        "subject": {"type": "Agent", "id": _unicode(question.agent)},
        "action": {"type": "Action", "id": action},
        "resource": {"type": resource, "id": _unicode(question.target)},
    }


def about_agent(question: Question) -> dict[str, object]:
    return {
        "user": _unicode(question.user),
        "uid": question.uid,
        "identity": question.identity,
        "lineage": [_unicode(agent) for agent in question.lineage],
        "team": _unicode(question.team),
        "instance": question.instance,
        "marks": list(question.marks),
        **({"pod": question.pod} if question.pod else {}),
    }


def about_operation(question: Question) -> dict[str, object]:
    return {
        "target": _unicode(question.target),
        "args": [_unicode(arg) for arg in question.args],
        "command": _unicode(shlex.join(question.args)),
        "cwd": _unicode(question.cwd),
        "program": _unicode(question.program),
        "rule": _unicode(question.rule),
        "listen": question.op == "listen",
    }


def context(question: Question, now: int, shape: str = "flat") -> dict[str, object]:
    """agentguard drops a `session` that is empty, and then finds it missing."""
    facts = about_operation(question) | about_agent(question)
    return {**({"args": facts} if shape == "nested" else facts), "session": {"ts": now}}


class _Uid(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    type: str
    id: str


class _Entity(msgspec.Struct, forbid_unknown_fields=True):
    uid: _Uid
    attrs: dict[str, Any] = {}
    parents: list[_Uid] = []
    tags: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET


class Entities:
    """Cedar entities that go with every question."""

    def __init__(self, stated: Iterable[_Entity] = ()) -> None:
        self._stated = {entity.uid: entity for entity in stated}

    @classmethod
    def load(cls, file: str | None) -> Self:
        if not file:
            return cls()
        try:
            text = files.read(file).decode("utf-8-sig")
            stated = msgspec.json.decode(text, type=list[_Entity])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"{file} is not a JSON list of Cedar entities: {error}.") from error
        if len(stated) > MAX_ENTITIES:
            raise InputError(f"{file} is over the limit of {MAX_ENTITIES} entities.")
        seen = set()
        for uid in (entity.uid for entity in stated):
            if uid in seen:
                raise InputError(f"{file} has {uid.type}::{uid.id!r} twice.")
            seen.add(uid)
        return cls(stated)

    def matter_to(self, question: Question) -> bool:
        return bool(self._stated) or len({*question.lineage, question.agent}) > 1

    def around(self, question: Question) -> list[_Entity]:
        """Makes each agent a child of its parent too, so that `principal in` binds sub-agents."""
        entities = dict(self._stated)
        parent: list[_Uid] = []
        for agent in dict.fromkeys([*question.lineage, question.agent]):
            uid = _Uid("Agent", _unicode(agent))
            entity = entities.get(uid) or _Entity(uid)
            entities[uid] = msgspec.structs.replace(entity, parents=entity.parents + parent)
            parent = [uid]
        return list(entities.values())


def _unicode(text: str) -> str:
    """Neither protobuf nor Cedar takes a lone surrogate, so one is spelled out as `\\udcXX`."""
    return text.encode(errors="backslashreplace").decode()
