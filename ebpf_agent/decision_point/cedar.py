"""A checked Cedar policy, and its answers."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import cedarpy
import msgspec

from ebpf_agent.decision_point.entities import EntityStore, Uid, references
from ebpf_agent.decision_point.files import read_text
from ebpf_agent.decision_point.query import Decision, Party, Query, Record, decode, to_cedar
from ebpf_agent.decision_point.schemas import (
    OWN_ACTIONS,
    OWN_RESOURCES,
    PREFIX,
    Schemas,
    is_action,
)
from ebpf_agent.errors import InputError

# cedarpy reports no positions, so we find where each policy of a file starts.
_STATEMENT = re.compile(r'(?:\s|//.*)*+((?:"(?:\\.|[^"\\])*+"|//.*|[^;])*+;?)')
_TOKEN = re.compile(
    r'"(?:\\.|[^"\\])*+"|//.*|(\|\||&&|[-+*!](?!=)|\b(?:if|when|unless)\b|[][(){}]|\.)'
)
_MAX_TOKENS = 4000
_MAX_NESTING = 200
MAX_NAME = 1024
_MAX_ERROR = 500  # characters; a gRPC status holds few


class CedarPolicy:
    def __init__(
        self, text: str, name: str, schemas: Schemas | None = None, store: EntityStore | None = None
    ) -> None:
        """Raises `InputError` with the name, line and cause of the first fault."""
        self._schemas = schemas or Schemas()
        self._store = store or EntityStore()
        self._labels: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self._named: set[Uid] = set()
        for index, (line, statement) in enumerate(_statements(text)):
            try:
                tree = self._checked(statement, f"{name}:{line}")
                notes = tree.pop("annotations", {})
                self._named.update(references(tree))
            except RecursionError as error:
                raise InputError(
                    f"{name}:{line}: this policy's conditions are too long or too deep."
                    " Split it, or test against a set: `[...].contains(...)`."
                ) from error
            key = f"policy{index}"  # Cedar numbers a file's policies in order
            label = self._labels[key] = notes.get("id") or f"at line {line}"
            self._reasons[key] = notes.get("reason") or f"Forbidden by the Cedar policy {label}."
        if not self._reasons:
            raise InputError(
                f"{name} holds no Cedar policy, so it would deny everything."
                " Start with `permit (principal, action, resource);`."
            )
        self._policies = cedarpy.PolicySet.from_str(text)
        self._actions = OWN_ACTIONS | set(filter(is_action, self._named))
        self._namespaced = {uid[1]: uid for uid in sorted(self._actions) if uid[0] != "Action"}
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:12]

    @classmethod
    def load(cls, path: Path, schema: Path | None = None, entities: Path | None = None) -> Self:
        stored = decode(read_text(entities), list[Record], str(entities)) if entities else []
        culprit, schema_text = entities, read_text(schema) if schema else None
        try:
            store = EntityStore(stored)
            culprit = schema
            schemas = Schemas(schema_text, store.types)
            culprit = entities
            cedarpy.Entities.from_json_str(_json(store.all()), schemas.given)
        except (ValueError, InputError, RecursionError) as error:
            raise InputError(f"{culprit}: {str(error)[:_MAX_ERROR]}") from error
        return cls(read_text(path), str(path), schemas, store)

    @property
    def unchecked_actions(self) -> list[str]:
        """Those that the policy names and no schema describes."""
        return sorted(action[1] for action in self._actions if not self._schemas.of(action))

    def _checked(self, statement: str, place: str) -> dict[str, Any]:
        """Validates one policy and returns it as Cedar's JSON."""
        if _too_intricate(statement):
            raise RecursionError
        try:
            parsed = json.loads(cedarpy.policies_to_json_str(statement))
        except ValueError as error:
            raise InputError(f"{place}: in the policy that starts here: {error}") from error
        if parsed["templates"]:
            raise InputError(f"{place}: a template would never apply. Fill in its slots.")
        tree: dict[str, Any] = parsed["staticPolicies"]["policy0"]
        if fault := self._schemas.fault(statement, tree | {"annotations": {}}):
            raise InputError(f"{place}: in the policy that starts here: {fault}")
        return tree

    def decide(self, query: Query) -> Decision:
        """Raises `InputError` if the query is malformed or does not fit its action's schema."""
        result = self._authorize(query)
        errors = result.diagnostics.errors
        if result.decision is cedarpy.Decision.NoDecision:
            raise InputError("; ".join(errors)[:_MAX_ERROR])
        if errors:  # Cedar skips a policy that fails, and it may have been a forbid
            cause = re.sub(r"`(policy\d+)`", lambda m: self._labels[m[1]], errors[0], count=1)
            return Decision(False, f"Cedar failed: {cause[:_MAX_ERROR]}", failed=True)
        deciding = sorted(result.diagnostics.reasons, key=lambda key: (len(key), key))
        labels = [self._labels[key] for key in deciding]
        if result.allowed:
            return Decision(True, policies=labels)
        reason = " ".join(self._reasons[key] for key in deciding)
        return Decision(False, reason or "No Cedar policy permits this.", labels)

    def _authorize(self, query: Query) -> cedarpy.AuthzResult:
        for role, party in ("subject", query.subject), ("resource", query.resource):
            if not party.type:
                raise InputError(f"the request has no {role}")
        action = self._action(query)
        schema = self._schemas.of(action)
        if not schema and query.resource.type in OWN_RESOURCES and action not in self._actions:
            raise InputError(f"unrecognized action `{action[1][:80]}` on a {query.resource.type}")
        context = _context(query, action, checked=bool(schema))
        if action in OWN_ACTIONS:
            query = _without_echoes(query, context)
        try:
            # The built-in schema gives entities no attributes, so it would refuse any properties.
            entities = cedarpy.Entities.from_json_str(
                _json(self._store.for_query(query, context, self._named)),
                None if self._schemas.is_built_in(action) else schema,
            )
        except ValueError as error:
            raise InputError(str(error)[:_MAX_ERROR]) from error
        question = {
            "principal": {"type": query.subject.type, "id": query.subject.id},
            "action": {"type": action[0], "id": action[1]},
            "resource": {"type": query.resource.type, "id": query.resource.id},
            "context": _json(context),
        }
        return cedarpy.is_authorized(question, self._policies, entities, schema)

    def _action(self, query: Query) -> Uid:
        """SDKs may leave out the prefix or the namespace, and must not slip past a forbid so."""
        name = query.action.name or query.action.id
        if not name:
            raise InputError("the request's action has no name")
        if max(len(name), len(query.resource.type)) > MAX_NAME:
            raise InputError(f"an action's or type's name may have at most {MAX_NAME} characters")
        space = query.resource.type.rpartition("::")[0]
        spellings = [("Action", name), ("Action", PREFIX + name)]
        if space:
            spellings.insert(0, (f"{space}::Action", name))
        for action in spellings:
            if action in self._actions or self._schemas.declares(action):
                return action
        return self._namespaced.get(name, ("Action", name))


def _context(query: Query, action: Uid, checked: bool) -> Record:
    context: Record = to_cedar(query.context or {})
    nested = context.get("args")
    if isinstance(nested, dict) and context.keys() <= {"args", "session", "trace"}:
        rest = {key: context[key] for key in context if key == "session" or not checked}
        context = rest | nested  # agentguard's nested form
    if query.action.properties and action not in OWN_ACTIONS:
        context["action"] = to_cedar(query.action.properties)
    if action in OWN_ACTIONS or not checked:
        context.setdefault("marks", [])
    return context


def _without_echoes(query: Query, context: Record) -> Query:
    """Over AuthZEN the daemon repeats its context as properties, which no schema declares."""

    def trimmed(party: Party) -> Party:
        own = {key: item for key, item in (party.properties or {}).items() if key not in context}
        return Party(party.type, party.id, own)

    subject, resource = trimmed(query.subject), trimmed(query.resource)
    return msgspec.structs.replace(query, subject=subject, resource=resource)


def _too_intricate(statement: str) -> bool:
    """Cedar's parser recurses without a limit, and would take the process down with it."""
    tokens = [token for token in _TOKEN.findall(statement) if token]
    depths = accumulate((token in "([{") - (token in ")]}") for token in tokens)
    return len(tokens) > _MAX_TOKENS or max(depths, default=0) + tokens.count("if") > _MAX_NESTING


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _statements(text: str) -> Iterator[tuple[int, str]]:
    line, counted = 1, 0
    for match in _STATEMENT.finditer(text):
        if match[1]:
            line += text.count("\n", counted, match.start(1))
            counted = match.start(1)
            yield line, match[1]
