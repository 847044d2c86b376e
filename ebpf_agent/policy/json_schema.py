"""A JSON Schema for editors, made from the models that validate a policy."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from ebpf_agent.policy import fields
from ebpf_agent.policy.schema import PolicyFile, Rule

HINTS = {
    "PolicyFile.profiles": "Sets of rules, by name. Each agent runs under one.",
    "PolicyFile.deciders": "Services and people that review and ask rules turn to, by name.",
    "PolicyFile.proxies": "HTTP proxies as HOST:PORT. Requests are judged by where they go.",
    "Selector.except": "Containers that this selector leaves out, such as sidecars.",
    "Match.image": "Globs for the image as the pod's spec writes it, with or without its tag.",
    "Profile.mode": "observe only records what enforce would do.",
    "Profile.extends": "Profiles that also bind this one. The strictest verdict wins.",
    "Profile.without": "Ids of rules to drop from the extended profiles.",
    "Profile.record": "Allowed operations to log. `policy learn` needs read.",
    "Profile.rules": "The first match wins.",
    "Profile.default": "The action when no rule matches; allow unless set.",
    "Rule.by_program": "The rule holds only for these calling programs.",
    "Rule.except_program": "The rule does not hold for these calling programs.",
    "Rule.reason": "Shown with each violation.",
    "Rule.mark": "A name that the agent's tree keeps once this rule lets an operation through.",
    "Rule.when_marked": "The rule holds only once the agent has one of these marks.",
    "Rule.on_deny": "What follows if a review's decider says no.",
    "Exec.program": "Globs that start with /, **/, ~/ or ${workspace}/.",
    "Exec.args": "Globs that must each match an argument, in this order.",
    "File.path": "Globs that start with /, **/, ~/ or ${workspace}/. dir/** includes dir.",
    "File.access": "Both unless given.",
    "Peer.address": "IP addresses, or networks like 10.0.0.0/8.",
    "Peer.host": "Names, or globs like *.example.org.",
    "Peer.socket": "Paths of Unix sockets, or @name.",
}
_TARGETS = "exec", "file", "connect", "listen"


def text() -> str:
    schema = PolicyFile.model_json_schema(schema_generator=_Generator)
    head = {"$schema": _Generator.schema_dialect, "title": "ebpf-agent policy"}
    return json.dumps(head | schema, indent=2) + "\n"


class _Generator(GenerateJsonSchema):
    """Describes what may be written, and not the values that it becomes."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        described = super().function_before_schema(schema)
        if schema["function"]["function"] is fields.listed:
            return {"anyOf": [described["items"], described]}
        return described

    def function_after_schema(
        self, schema: core_schema.AfterValidatorFunctionSchema
    ) -> JsonSchemaValue:
        described = super().function_after_schema(schema)
        if schema["function"]["function"] is fields.filled:
            described["anyOf"][1]["minItems"] = 1
        return described

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        values = self.generate_inner(schema["values_schema"])
        return {"type": "object", "additionalProperties": _or_blank(values)}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        described.pop("title", None)
        described["additionalProperties"] = False
        properties = described["properties"]
        for key in model.may_be_blank:
            properties[key] = _or_blank(properties[key])
        for key, value in properties.items():
            if hint := HINTS.get(f"{model.__name__}.{key}"):
                properties[key] = value | {"description": hint}
        if model is Rule:
            described["oneOf"] = [{"required": [key]} for key in _TARGETS]
        return described


def _or_blank(described: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [*described.get("anyOf", [described]), {"type": "null"}]}
