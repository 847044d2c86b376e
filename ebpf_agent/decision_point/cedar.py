"""A Cedar policy that is checked against our schema, and its answers."""

import json
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Self

import cedarpy

from ebpf_agent.errors import InputError
from ebpf_agent.proto.agentguard_pb2 import EntityRef, EvaluationRequest, EvaluationResponse

SCHEMA = files("ebpf_agent.decision_point").joinpath("schema.cedarschema").read_text("utf-8")
MAX_ENTITIES = 256  # in one request; the work on their ancestry is quadratic

# cedarpy reports no positions, so we find where each policy of a file starts.
_STATEMENT = re.compile(r'(?:\s|//.*)*+((?:"(?:\\.|[^"\\])*+"|//.*|[^;])*+;?)')


class CedarPolicy:
    def __init__(self, text: str, name: str) -> None:
        """Raises `InputError` with the name, line and cause of the first fault."""
        self._schema = cedarpy.Schema.from_str(SCHEMA)
        self._reasons: dict[str, str] = {}
        for index, (line, statement) in enumerate(_statements(text)):
            notes = self._annotations(statement, f"{name}:{line}")
            label = notes.get("id") or f"at line {line}"
            # Cedar numbers a file's policies in order.
            self._reasons[f"policy{index}"] = (
                notes.get("reason") or f"Forbidden by the Cedar policy {label}."
            )
        if not self._reasons:
            raise InputError(
                f"{name} holds no Cedar policy, so it would deny everything."
                " Start with `permit (principal, action, resource);`."
            )
        self._policies = cedarpy.PolicySet.from_str(text)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(path.read_text("utf-8-sig"), str(path))
        except OSError as error:
            raise InputError(f"Can't read {path}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text.") from error

    def _annotations(self, statement: str, place: str) -> dict[str, str]:
        """Validates one policy and returns its annotations."""
        if errors := cedarpy.validate_policies(statement, self._schema).errors:
            cause = errors[0].error.removeprefix("for policy `policy0`, ")
            raise InputError(f"{place}: in the policy that starts here: {cause}")
        parsed = json.loads(cedarpy.policies_to_json_str(statement))
        if parsed["templates"]:
            raise InputError(f"{place}: a template would never apply. Fill in its slots.")
        return dict(parsed["staticPolicies"]["policy0"].get("annotations", {}))

    def evaluate(self, request: EvaluationRequest) -> EvaluationResponse:
        """Raises `InputError` if the request does not fit the schema."""
        question = {
            "principal": _uid("subject", request.subject),
            "action": _uid("action", request.action),
            "resource": _uid("resource", request.resource),
            "context": _context(request.context_json),
        }
        entities = _entities(request.entities_json)
        result = cedarpy.is_authorized(question, self._policies, entities, self._schema)
        errors = result.diagnostics.errors
        if result.decision is cedarpy.Decision.NoDecision:
            # An error about entities quotes them first, at more length than a gRPC status holds.
            raise InputError("; ".join(errors).replace(f" from:\n{entities}", "")[:500])
        if errors:  # Cedar skips a policy that fails, and it may have been a forbid
            return EvaluationResponse(decision=False, reason=f"Cedar failed: {errors[0]}")
        if result.allowed:
            return EvaluationResponse(decision=True)
        forbidding = sorted(result.diagnostics.reasons, key=lambda policy: (len(policy), policy))
        reason = " ".join(self._reasons[policy] for policy in forbidding)
        return EvaluationResponse(decision=False, reason=reason or "No Cedar policy permits this.")


def _statements(text: str) -> Iterator[tuple[int, str]]:
    line, counted = 1, 0
    for match in _STATEMENT.finditer(text):
        if match[1]:
            line += text.count("\n", counted, match.start(1))
            counted = match.start(1)
            yield line, match[1]


def _uid(role: str, entity: EntityRef) -> dict[str, str]:
    if not entity.type:
        raise InputError(f"the request has no {role}")
    return {"type": entity.type, "id": entity.id}


def _entities(text: str) -> str:
    text = text or "[]"
    try:
        entities = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"entities_json is not JSON: {error}") from error
    if not isinstance(entities, list) or len(entities) > MAX_ENTITIES:
        raise InputError(f"entities_json must be a list of at most {MAX_ENTITIES} entities")
    return text


def _context(text: str) -> str:
    try:
        return json.dumps({"marks": []} | json.loads(text or "{}"))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError("context_json is not a JSON object") from error
