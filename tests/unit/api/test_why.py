"""`why`: who may ask about whom, and what they are told."""

import json
import os
from dataclasses import replace

import pytest

from ebpf_agent.api.enrol_client import history, watch, why
from ebpf_agent.errors import NotFoundError
from ebpf_agent.policy.loader import load

HOSTILE = "/srv/\udcff\x1b[2J\n  rule  none\u202e<b>"


@pytest.fixture
def agents(daemon):
    """Alice's lead and its helper, another run of her lead, and Bob's. Event 2n is a refusal."""
    lead = daemon.add("lead", 1)
    made = [lead, daemon.add("helper", 1, lead), daemon.add("lead", 1), daemon.add("bob", 2)]
    for agent in made:
        daemon.act(agent, op="start")
        daemon.refuse(agent, rule="quarantine")
    return made


def enter(daemon, index):
    owner, agent = daemon.running[index]
    daemon.running[index] = owner, replace(agent, pids=[os.getpid()])


def answered(ask, choices):
    found = []
    for choice in choices:
        try:
            ask(choice)
            found.append(choice)
        except NotFoundError:
            pass
    return found


@pytest.mark.parametrize(
    ("uid", "inside", "visible"),
    [(0, None, [0, 1, 2, 3]), (1, None, [0, 1, 2]), (2, None, [3]), (0, 0, [0, 1]), (1, 1, [1])],
)
def test_who_may_ask_about_whom(daemon, agents, uid, inside, visible):
    daemon.uid = uid
    if inside is not None:
        enter(daemon, inside)
    assert why()["event"]["instance"] == agents[visible[-1]].instance
    assert answered(lambda n: why(2 * n + 2), range(4)) == visible
    assert answered(lambda n: why(agent=agents[n].instance), range(4)) == visible
    assert answered(lambda n: list(history(agents[n].instance)), range(4)) == visible

    def watched(n):
        if not any("op" in reply for reply in watch(agents[n].instance, 0, follow=False)):
            raise NotFoundError

    assert answered(watched, range(4)) == visible


def test_inside_an_agent_an_id_means_no_other_run_of_it(daemon, agents):
    enter(daemon, 0)
    seen = {reply["instance"] for reply in history("lead") if "op" in reply}
    assert seen == {agents[0].instance, agents[1].instance}


def test_the_whole_story(daemon, cli, tmp_path):
    file = tmp_path / "policy.yaml"
    rule = "{id: no-keys, file: {path: /srv/**}, action: deny}"
    file.write_text(f"version: 1\nprofiles:\n  p:\n    rules:\n      - {rule}\n")
    daemon.policy = load(file)
    agent = daemon.add("helper", under=daemon.add("lead"))
    daemon.act(agent, op="start", more={"layers": [{"profile": "p", "workspace": None}]})
    daemon.act(agent, op="exec", pid=5, target="/bin/bash", args=["bash", "-lc", "make test"])
    daemon.act(agent, op="exec", pid=6, ppid=5, target="/bin/cat", args=["cat", "a key"])
    where = {"profile": "p", "source": "policy.yaml:5"}
    daemon.refuse(agent, "/srv/a key", pid=6, ppid=5, program="/bin/cat", **where)
    daemon.act(agent, op="kill", verdict="kill")
    text = cli("why").stdout
    assert text.startswith(
        "denied: read '/srv/a key'\n"
        "  rule     no-keys of p (policy.yaml:5)\n"
        "  reason   Not for agents.\n"
        "  agent    lead > helper (instance 0001)\n"
        "  command  cat 'a key'\n"
        "  from     make test\n"
    )
    lines = file.read_text().splitlines(keepends=True)
    assert "above line 5" in " ".join(text.split())
    file.write_text("".join([*lines[:4], text.rpartition("\n\n")[2], *lines[4:]]))
    assert cli("policy", "check", file, "--profile", "p", "read", "/srv/a key").returncode == 0
    daemon.policy = None
    assert "not the policy in force" in why()["no_exception"]


def test_an_agent_that_has_outlived_the_record_of_its_start(daemon):
    daemon.policy = load(None)
    daemon.refuse(daemon.add("a"), "/etc/shadow", rule="no-password-hashes", profile="baseline")
    assert "no-password-hashes" in why()["exception"][0]["yaml"]
    daemon.running.clear()
    assert "no longer says" in why()["no_exception"]


def test_hostile_text_is_harmless_and_whole_in_json(daemon, cli):
    daemon.refuse(daemon.add("a"), HOSTILE, rule="quarantine")
    lines = cli("why").stdout.split("\n")
    assert all(line.isprintable() and not line.startswith("  rule  none") for line in lines)
    assert json.loads(cli("why", "1", "--json").stdout)["target"] == HOSTILE


def test_nothing_to_explain(daemon, cli):
    daemon.act(daemon.add("a"), op="start")
    with pytest.raises(NotFoundError, match="no agent of yours called 'b'"):
        why(agent="b")
    result = cli("why", "--agent", "a")
    assert (result.returncode, "nothing has been refused" in result.stderr) == (1, True)
