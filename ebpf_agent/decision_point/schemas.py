"""Checks policies against the daemon's schema and a user's, and leaves room for SDKs' names."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from importlib.resources import files
from typing import Any

import cedarpy

from ebpf_agent.decision_point.entities import Uid, references

SCHEMA = files("ebpf_agent.decision_point").joinpath("schema.cedarschema").read_text("utf-8")
PREFIX = "ToolCall::"
OWN_ACTIONS: set[Uid] = {("Action", name) for name in re.findall(rf'"({PREFIX}\w+)"', SCHEMA)}
OWN_RESOURCES = {"Program", "File", "Host"}
OWN_TYPES = {"Agent", *OWN_RESOURCES}
_OWN_FIELDS = set(re.findall(r"(?m)^  (\w+):", SCHEMA))

# What a daemon's rules call the operations, and so what people write by mistake.
_RULE_NAMES = {"read": "file_read", "write": "file_write", "listen": "connect"}
_INAPPLICABLE = "unable to find an applicable action"


class Schemas:
    """The built-in schema governs the daemon's actions, and the user's, if any, all others."""

    def __init__(self, text: str | None = None, stored_types: Iterable[str] = ()) -> None:
        """Raises `ValueError` if the text is no schema."""
        self._own = cedarpy.Schema.from_str(SCHEMA)
        self._stored_types = set(stored_types)
        self._text = text or ""
        self.given = None if text is None else cedarpy.Schema.from_str(text)
        self._knows = lru_cache(4096)(self._probe)
        self._replaced = any(map(self.declares, OWN_ACTIONS))

    def declares(self, action: Uid) -> bool:
        """Whether the user's schema has this action."""
        return bool(self.given) and self._knows(
            f"action == {action[0]}::{json.dumps(action[1], ensure_ascii=False)}, resource"
        )

    def is_built_in(self, action: Uid) -> bool:
        return action in OWN_ACTIONS and not self._replaced

    def of(self, action: Uid) -> cedarpy.Schema | None:
        return self._own if self.is_built_in(action) else self.given

    def fault(self, statement: str, tree: dict[str, Any]) -> str | None:
        """What is wrong with a policy, which is given as text and as Cedar's JSON."""
        if self.given and self._replaced:
            return next(iter(_errors(statement, self.given)), None)
        named = set(references(tree))
        actions = set(filter(is_action, named))
        types = {kind for kind, _ in named - actions} | {
            node["entity_type"] for node in _nodes(tree, "entity_type")
        }
        other_actions, other_types = actions - OWN_ACTIONS, types - OWN_TYPES
        if not self.given and (slip := self._slip(actions, types, _context_fields(tree))):
            return f"{slip} If an SDK does use that name, declare it with --schema."
        checks = [_errors(statement, _own_schema_with(other_actions, other_types))]
        if self.given:
            missing = {kind for kind in OWN_TYPES if not self._knows(f"action, resource is {kind}")}
            checks.append(_errors(statement, f"{self._text}\n{_stubs(OWN_ACTIONS, missing)}"))
        elif other_actions or (other_types and not actions):
            checks.append([])  # it may apply to an SDK's question, which has no schema
        errors = [error for check in checks for error in check]
        # A policy that names only our actions must apply to one of them.
        binding = checks[:1] if actions and not other_actions else checks
        if not all(any(_INAPPLICABLE in error for error in check) for check in binding):
            errors = [error for error in errors if _INAPPLICABLE not in error]
        return next(iter(errors), None)

    def _probe(self, scope: str) -> bool:
        errors = _errors(f"permit (principal, {scope});", self.given or "")
        return all(_INAPPLICABLE in error for error in errors)

    def _slip(self, actions: set[Uid], types: set[str], fields: set[str]) -> str | None:
        """Tells a misspelling of one of our names from a name of an SDK's."""
        other_actions = sorted(name for _, name in actions - OWN_ACTIONS)
        reads_ours = bool(fields) and fields <= _OWN_FIELDS and not actions & OWN_ACTIONS
        for name in other_actions:
            if meant := _meant_action(name, loosely=reads_ours):
                return f"unrecognized action `{name}`. Did you mean `{meant}`?"
        if other_actions:
            if (ours := types & OWN_RESOURCES) and not actions & OWN_ACTIONS:
                return f"unrecognized action `{other_actions[0]}` on a {min(ours)}."
            return None
        for kind in sorted(types - OWN_TYPES - self._stored_types):
            if actions or any(_alike(kind, own) for own in OWN_TYPES):
                return f"unrecognized entity type `{kind}`."
        return None


def is_action(uid: Uid) -> bool:
    return uid[0].rpartition("::")[2] == "Action"


def _errors(statement: str, schema: str | cedarpy.Schema) -> list[str]:
    errors = cedarpy.validate_policies(statement, schema).errors
    return [error.error.removeprefix("for policy `policy0`, ") for error in errors]


def _context_fields(tree: Any) -> set[str]:
    """Those that a policy reads, less the two that SDKs' questions have too."""
    reads = (node for node in _nodes(tree, "attr") if node.get("left") == {"Var": "context"})
    return {node["attr"] for node in reads} - {"session", "marks"}


def _nodes(tree: Any, key: str) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        if isinstance(tree.get(key), str):
            yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for item in tree:
            yield from _nodes(item, key)


def _own_schema_with(actions: set[Uid], types: set[str]) -> str:
    """Ours may be `in` the other types, or Cedar would check nothing after such a test."""
    parents = ", ".join(sorted({"Agent"} | types))
    schema = re.sub(r"(?m)^(entity .*?)( in \[Agent\])?;", rf"\1 in [{parents}];", SCHEMA)
    return schema + _stubs(actions, types)


def _stubs(actions: set[Uid], types: set[str]) -> str:
    """Declares names and nothing about them, so that they apply to no request."""
    spaces: dict[str, str] = {}
    for kind, name in actions:
        space = kind.rpartition("::")[0]
        spaces[space] = spaces.get(space, "") + f"action {json.dumps(name, ensure_ascii=False)};"
    for kind in types:
        space, _, name = kind.rpartition("::")
        spaces[space] = spaces.get(space, "") + f"entity {name};"
    return "".join(
        f"namespace {space} {{{body}}}" if space else body for space, body in spaces.items()
    )


def _meant_action(name: str, loosely: bool) -> str | None:
    bare = name.removeprefix(PREFIX)
    if bare != name and bare in _RULE_NAMES:
        return PREFIX + _RULE_NAMES[bare]
    for _, own in sorted(OWN_ACTIONS):
        if _alike(name, own) or _alike(PREFIX + name, own) or (loosely and _akin(name, own)):
            return own
    return None


def _akin(one: str, other: str) -> bool:
    """True for `execute` and `exec`, or `write_file` and `file_write`."""
    words = (" ".join(sorted(name.rpartition(":")[2].split("_"))) for name in (one, other))
    return SequenceMatcher(None, next(words), next(words)).ratio() > 0.7


def _alike(one: str, other: str) -> bool:
    """Equal but for case, punctuation, and a letter added, dropped, changed or moved."""

    def shortenings(name: str) -> set[str]:
        letters = re.sub(r"[\W_]", "", name.lower())[:64]
        return {letters[:i] + letters[i + 1 :] for i in range(len(letters) + 1)}

    return bool(shortenings(one) & shortenings(other))
