import asyncio
import json

import pytest

from ebpf_agent.deciders.question import Answer
from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.decision_point.server import serving
from ebpf_agent.errors import InputError
from tests.fake_deciders import SERVERS, asking, in_loop

POLICY = """
permit (principal in Agent::"trusted", action, resource);
@reason("Marked.") forbid (principal, action, resource) when { context.marks.contains("m") };
@reason("Prod.") forbid (principal, action, resource)
when { context has pod && context.pod.namespace == "prod" };
"""
POD = {"namespace": "prod", "name": "bot-1", "container": "main", "image": "example.com/bot"}
LEAD = {"uid": {"type": "Agent", "id": "lead"}, "parents": [{"type": "Agent", "id": "trusted"}]}


def written(directory, policy=POLICY, entities=(LEAD,)):
    (directory / "p").write_text(policy, "utf-8-sig", newline="\r\n")
    text = entities if isinstance(entities, str) else json.dumps(entities, indent=1)
    (directory / "e").write_text(text, "utf-8-sig", newline="\r\n")
    return directory / "p", directory / "e"


async def check(ask):
    cases = [
        ({}, Answer(True)),
        ({"agent": "lead/sub", "lineage": ["lead", "lead/sub"]}, Answer(True)),
        ({"agent": "other"}, Answer(False, "No Cedar policy permits this.")),
        ({"marks": ["m"], "op": "connect"}, Answer(False, "Marked.")),
        ({"pod": POD}, Answer(False, "Prod.")),
        ({"pod": POD | {"namespace": "test"}}, Answer(True)),
    ]
    asked = [ask(args=["\udcff", str(n)], **changes) for n in range(50) for changes, _ in cases]
    assert await asyncio.gather(*asked) == [answer for _, answer in cases] * 50


@in_loop
async def test_embedded(tmp_path):
    policy, entities = written(tmp_path)
    async with asking("cedar", policy=policy, entities=entities) as ask:
        await check(ask)


@pytest.mark.parametrize("kind", SERVERS)
@in_loop
async def test_the_decision_point_gives_the_same_answers(kind, tmp_path):
    policy, entities = written(tmp_path)
    async with (
        serving(CedarPolicy.load(policy, entities=entities), "127.0.0.1:0") as address,
        asking(kind, address=address) as ask,
    ):
        await check(ask)


@pytest.mark.parametrize("kind", SERVERS[:2])
@in_loop
async def test_entities_can_come_with_the_question(kind, tmp_path):
    policy, entities = written(tmp_path)
    async with (
        serving(CedarPolicy.load(policy), "127.0.0.1:0") as address,
        asking(kind, address=address, entities=entities, context="nested") as ask,
    ):
        await check(ask)


@in_loop
async def test_a_bad_policy_is_refused_with_its_line(tmp_path):
    policy, _ = written(tmp_path, policy=POLICY + "forbid (principal);")
    with pytest.raises(InputError, match=r"gate can't be used. .*/p:6: "):
        await asking("cedar", policy=policy).__aenter__()


@pytest.mark.parametrize(
    ("entities", "cause"),
    [
        ("{", "/e is not a JSON list of Cedar entities"),
        ([{**LEAD, "parent": []}], "unknown field `parent`"),
        ([LEAD] * 2, "Agent::'lead' twice"),
        ([LEAD] * 241, "limit of 240"),
    ],
)
@in_loop
async def test_bad_entities_are_refused(tmp_path, entities, cause):
    _, file = written(tmp_path, entities=entities)
    with pytest.raises(InputError, match=cause):
        await asking("agentguard", address="127.0.0.1:1", entities=file).__aenter__()
