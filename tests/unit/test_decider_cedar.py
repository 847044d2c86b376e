import json

import pytest

from ebpf_agent.deciders.question import Answer
from ebpf_agent.errors import InputError
from tests.fake_deciders import asking, in_loop

POLICY = """
permit (principal in Agent::"trusted", action, resource);
@reason("Marked.") forbid (principal, action, resource) when { context.marks.contains("m") };
"""
LEAD = {"uid": {"type": "Agent", "id": "lead"}, "parents": [{"type": "Agent", "id": "trusted"}]}


def cedar(directory, policy=POLICY, entities=(LEAD,)):
    (directory / "p").write_text(policy, "utf-8-sig", newline="\r\n")
    text = entities if isinstance(entities, str) else json.dumps(entities, indent=1)
    (directory / "e").write_text(text, "utf-8-sig", newline="\r\n")
    return asking("cedar", policy=directory / "p", entities=directory / "e")


@in_loop
async def test_entities_lineage_and_marks(tmp_path):
    async with cedar(tmp_path) as ask:
        assert await ask() == Answer(True)
        assert await ask(agent="lead/sub", lineage=["lead", "lead/sub"]) == Answer(True)
        assert await ask(agent="other") == Answer(False, "No Cedar policy permits this.")
        assert await ask(marks=["m"]) == Answer(False, "Marked.")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"policy": POLICY + "forbid (principal);"}, "/p:4: "),
        ({"entities": "{"}, "/e is not a JSON list of Cedar entities"),
        ({"entities": [{**LEAD, "parent": []}]}, "unknown field `parent`"),
        ({"entities": [LEAD] * 2}, "Agent::'lead' twice"),
        ({"entities": [LEAD] * 241}, "limit of 240"),
        ({"entities": [{"uid": {"type": "no type", "id": "x"}}]}, "/e does not fit the schema"),
    ],
)
@in_loop
async def test_bad_files_refuse_the_policy(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        await cedar(tmp_path, **files).__aenter__()
