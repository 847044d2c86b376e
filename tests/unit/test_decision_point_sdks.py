"""One policy for the daemon's actions and SDKs' own, with and without a schema and entities."""

import json

import msgspec
import pytest

from ebpf_agent.deciders.agentguard import to_request
from ebpf_agent.deciders.question import Question
from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.decision_point.grpc_api import from_grpc
from ebpf_agent.decision_point.query import Query
from ebpf_agent.decision_point.schemas import SCHEMA as OURS
from ebpf_agent.errors import InputError

PERMIT = "permit (principal, action, resource);\n"
EXEC = 'action == Action::"ToolCall::exec"'
MAIL = 'action == Action::"ToolCall::send_email"'
SCHEMA = """
entity User; entity Agent { parent?: Agent }; entity Mailbox { owner: String };
action "ToolCall::send_email"
  appliesTo { principal: [User, Agent], resource: Mailbox, context: { to: String } };
"""
PIP = from_grpc(
    to_request(Question(agent="a", instance="i", rule="r", op="exec", target="/pip", uid=0), 0)
)


@pytest.fixture
def load(tmp_path):
    def load(*texts):
        paths = [text and tmp_path / name for name, text in zip("pse", texts, strict=False)]
        for path, text in zip(paths, texts, strict=True):
            if path:
                path.write_text(text, "utf-8-sig", newline="\r\n")
        return CedarPolicy.load(*paths)

    return load


def decide(policy, **changes):
    query = {
        "subject": {"type": "User", "id": "u"},
        "action": {"name": "ToolCall::send_email"},
        "resource": {"type": "Mailbox", "id": "m"},
        "context": {"to": "x"},
    }
    return policy.decide(msgspec.convert(query | changes, Query))


def mailbox(**properties):
    return {"type": "Mailbox", "id": "m", "properties": properties}


@pytest.mark.parametrize(
    "rest",
    [
        f'(principal, {MAIL}, resource) when {{ context.to == "x" }}',
        f'(principal, action, resource) when {{ {MAIL} && context.to == "x" }}',
        '(principal, action, resource is Mailbox) when { context.to == "x" }',
        '(principal == User::"u", action, resource)',
        '(principal is User, action in [Action::"send_email", Action::"ToolCall::exec"], resource)',
        '(principal is User, action == Mail::Action::"send_email", resource)',
    ],
)
def test_a_forbid_about_an_sdk_binds_it_alone(load, rest):
    policy = load(f"{PERMIT}forbid {rest};")
    decision = decide(policy, action={"name": "send_email"})
    assert (decision.allowed, decision.policies) == (False, ["at line 2"])
    assert policy.decide(PIP).allowed


@pytest.mark.parametrize("schema", [None, SCHEMA])
@pytest.mark.parametrize(
    "rest",
    [
        *(
            f'(principal, action == Action::"{name}", resource)'
            for name in ["ToolCall::exce", "exec", "Toolcall:exec", "ToolCall::write", "FileRead"]
        ),
        '(principal, action == Action::"ToolCall::spawn", resource is Program)',
        '(principal, action == Action::"write_file", resource) when { context.target == "" }',
        f'(principal, action in [Action::"ToolCall::conect", {MAIL[10:]}], resource)',
        f'(principal, action in [{EXEC[10:]}, {MAIL[10:]}], resource) when {{ context.to == "" }}',
        f"(principal, {EXEC}, resource is Binary)",
        f"(principal, {EXEC}, resource is Mailbox)",
        f"(principal, {EXEC}, resource is File)",
        '(principal in Agnet::"lead", action, resource)',
        '(principal in Group::"g", action, resource) when { context.taget == "" }',
    ],
)
def test_a_slip_about_our_own_actions_is_an_error(load, rest, schema):
    with pytest.raises(InputError, match="p:2: "):
        load(f"{PERMIT}forbid {rest};", schema)


def test_a_forbid_that_cannot_be_evaluated_denies(load):
    policy = load(f"{PERMIT}forbid (principal, {MAIL}, resource) when {{ resource.size > 5 }};")
    assert decide(policy, resource=mailbox(size=5.0, note=None, ratio=0.5)).allowed
    for resource in mailbox(), mailbox(size=5.5), mailbox(size=2**70), mailbox(size=None):
        decision = decide(policy, resource=resource)
        assert not decision.allowed and decision.failed and "at line 2" in decision.reason


def test_action_properties_and_a_nested_context(load):
    policy = load(
        f'permit (principal, {MAIL}, resource) when {{ context.action.soft && context.to == "y" }};'
    )
    for soft in True, False:
        action = {"name": "send_email", "properties": {"soft": soft}}
        assert decide(policy, action=action, context={"args": {"to": "y"}}).allowed is soft
    assert policy.unchecked_actions == ["ToolCall::send_email"]


def test_lineage_stands_in_for_entities(load):
    policy = load(PERMIT + 'forbid (principal in Agent::"lead", action, resource);')
    for root, allowed in ("lead", False), ("other", True):
        decision = decide(
            policy,
            subject={"type": "Agent", "id": "c", "properties": {"team": "t"}},
            action={"name": "exec"},
            resource={"type": "Program", "id": "/pip"},
            context=PIP.context | {"lineage": [root, "b", "c"]},
        )
        assert decision.allowed is allowed


def test_a_schema_checks_an_sdks_policies_and_questions(load):
    text = f"permit (principal, {EXEC}, resource); permit (principal, {MAIL}, resource is Mailbox)"
    policy = load(text + 'when { resource.owner == "u" };', SCHEMA)
    assert policy.decide(PIP).allowed and not policy.unchecked_actions
    assert decide(policy, action={"id": "send_email"}, resource=mailbox(owner="u")).allowed
    for bad in {"context": {}}, {"action": {"name": "fly"}}, {"resource": mailbox(owner=1)}:
        with pytest.raises(InputError):
            decide(policy, **bad)
    with pytest.raises(InputError, match="ownr"):
        load(text + 'when { resource.ownr == "u" };', SCHEMA)


def test_a_schema_may_replace_ours(load):
    schema = OURS.replace("in [Agent];", "in [Agent] { trusted?: Bool };")
    entities = json.dumps([{"uid": {"type": "Agent", "id": "a"}, "attrs": {"trusted": True}}])
    text = "permit (principal, action, resource) when { principal has trusted };"
    assert load(text, schema, entities).decide(PIP).allowed
    assert not load(text, schema).decide(PIP).allowed
    assert decide(
        load(text, schema),
        subject={"type": "Agent", "id": "a", "properties": {"uid": 0, "trusted": True}},
        action={"name": "ToolCall::exec"},
        resource={"type": "Program", "id": "/pip", "properties": {"target": "/pip"}},
        context=PIP.context,
    ).allowed


def test_stored_entities_join_a_requests_and_outrank_them(load):
    def uid(kind, name):
        return {"type": kind, "id": name}

    entities = [
        {"uid": uid("Agent", "a"), "parents": [uid("Group", "inner")]},
        {"uid": uid("Group", "inner"), "parents": [uid("Group", "outer")]},
        {"uid": uid("Mailbox", "m"), "attrs": {"owner": {"__entity": uid("User", "boss")}}},
        {"uid": uid("User", "boss"), "attrs": {"away": True}},
    ]
    text = f"""permit (principal in Group::"outer", {EXEC}, resource);
        permit (principal, {MAIL}, resource) when {{ resource.owner.away && resource.open }};"""
    policy = load(text, None, json.dumps(entities))
    assert policy.decide(PIP).allowed
    assert decide(policy, resource=mailbox(owner="me", open=True)).allowed


@pytest.mark.parametrize(
    ("schema", "entities", "culprit"),
    [
        ("entity {", None, "/s: "),
        (None, "{", "/e: "),
        (None, "[{}]", "/e: an entity must"),
        (SCHEMA, '[{"uid": {"type": "Mailbox", "id": "m"}}]', "/e: "),
    ],
)
def test_a_bad_file_is_named(load, schema, entities, culprit):
    with pytest.raises(InputError, match=culprit):
        load(PERMIT, schema, entities)
