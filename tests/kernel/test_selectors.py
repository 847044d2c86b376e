"""Identity with no change to the workload."""

import json
import os
import shutil
import signal
import subprocess
import time
from errno import EACCES
from pathlib import Path

import pytest
import yaml

from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import Error
from tests.kernel.harness import (
    ALICE,
    BOB,
    Died,
    Process,
    become,
    deny_file,
    forked,
    make,
    read,
    spawn,
    until,
)

pytestmark = pytest.mark.hooks

CGROUPS = Path("/sys/fs/cgroup")
CONTAINER = f"system.slice/docker-{'5e' * 32}.scope"


@pytest.fixture
def key(tmp):
    return make(tmp / "key")


@pytest.fixture
def bot(tmp):
    """A program whose first act is to read its argument."""
    return Path(shutil.copy("/bin/cat", tmp / "bot"))


@pytest.fixture
def select(daemon, key):
    """Loads selectors. Their profile, `bot` unless they name one, refuses the key."""

    def load(*selectors, profiles=None, **more):
        profiles = {"bot": {"rules": [{"id": "key", **deny_file(key)}]}, **(profiles or {})}
        agents = [{"id": "bot", "profile": "bot", **each} for each in selectors]
        policy = {"version": 1, "profiles": profiles, "agents": agents, **more}
        daemon.load(yaml.safe_dump(json.loads(json.dumps(policy, default=str))))

    yield load
    daemon.end_agents()
    daemon.load("version: 1\n")


def enter(cgroup):
    (CGROUPS / cgroup).mkdir(parents=True, exist_ok=True)
    (CGROUPS / cgroup / "cgroup.procs").write_text("0")


def spawn_in(cgroup, *argv, uid=0):
    return spawn(*argv, preexec_fn=lambda: (enter(cgroup), become(uid)))


def refusals(daemon):
    return [(event["agent"], event["rule"]) for event in daemon.events(verdict="deny")]


def agent_with(daemon, pid):
    return next((each for each in daemon.call("agents") if pid in each.pids), None)


def test_a_program_is_an_agent_from_its_first_instruction(daemon, select, bot, key, tmp):
    select({"match": {"program": bot}, "team": "blue"})
    assert forked(lambda: [spawn(bot, key), spawn("cat", key), read(key)], ALICE) == [1, 0, 0]
    assert refusals(daemon) == [("bot", "key")]
    start, first, *_ = daemon.events(agent="bot")
    assert (start["op"], start["identity"], start["team"]) == ("start", "assigned", "blue")
    assert (first["op"], first["target"], first["uid"]) == ("exec", str(bot), ALICE)


def test_scripts_and_links_match_and_children_stay_in_one_instance(daemon, select, key, bot, tmp):
    script = make(tmp / "script", f'#!/bin/sh\n[ "$1" ] || exec "$0" again\ncat {key}\n', 0o755)
    select({"match": {"program": [script, tmp / "later"]}})
    (tmp / "later").symlink_to(bot)
    assert [spawn(script), spawn(tmp / "later", key), spawn(bot, key)] == [1, 1, 0]
    assert [event["agent"] for event in daemon.events(op="start")] == ["bot", "bot"]


def test_every_key_must_match(daemon, select, bot, key):
    select({"match": {"program": bot, "user": ["alice", 77]}})
    runs = [spawn(bot, key, user=uid) for uid in (ALICE, 77, BOB, 0)]
    assert [*runs, spawn("cat", key, user=ALICE)] == [1, 1, 0, 0, 0]


def test_units_and_cgroups(daemon, select, key):
    select({"match": {"unit": "bot@*"}}, {"id": "job", "match": {"cgroup": "/jobs/*"}})
    places = {
        "system.slice/system-bot.slice/bot@1.service": 1,
        "system.slice/bot@1.service/worker": 1,
        "jobs/7/step": 1,
        "system.slice/other.service": 0,
        "user.slice/user@4001.service/app.slice/bot@1.service": 0,  # a name that a user chose
    }
    assert {place: spawn_in(place, "cat", key) for place in places} == places
    assert refusals(daemon) == [("bot", "key"), ("bot", "key"), ("job", "key")]


def test_each_selector_adds_a_layer_and_inside_an_agent_makes_a_sub_agent(
    daemon, select, bot, key, tmp
):
    plan, note, leads = make(tmp / "plan"), make(tmp / "note"), make(tmp / "leads")
    profiles = {
        "second": {"rules": [{"id": "plan", **deny_file(plan)}]},
        "lead": {"rules": [{"id": "leads", **deny_file(leads)}]},
    }
    second = {"id": "other", "profile": "second", "match": {"program": tmp / "b*"}}
    select({"match": {"program": bot}}, second, profiles=profiles)

    def work():
        return [spawn(bot, file) for file in (key, plan, leads, note)] + [read(key)]

    assert daemon.run(work, id="lead", profile="lead") == [1, 1, 1, 0, 0]
    assert refusals(daemon) == [("lead/bot", rule) for rule in ("key", "plan", "leads")]


def test_the_workspace_is_where_it_started_unless_that_is_a_home(daemon, select, bot, tmp):
    rule = {"id": "own", **deny_file("${workspace}/secret")}
    select({"profile": "own", "match": {"program": bot}}, profiles={"own": {"rules": [rule]}})
    places = [tmp / "project", Path("/home/alice")]
    assert [spawn(bot, make(place / "secret"), cwd=place) for place in places] == [1, 0]
    assert spawn(bot, tmp / "project/secret", cwd=tmp) == 0


def test_a_running_tree_is_adopted_whole(daemon, select, key):
    def sleeper():
        return subprocess.Popen(["sleep", "60"]).pid

    with (
        Process(sleeper, lambda: read(key), uid=ALICE) as alices,
        Process(lambda: 0, lambda: read(key), uid=BOB) as bobs,
    ):
        child, _ = alices.step(), bobs.step()
        select({"match": {"user": "alice"}})
        assert (alices.step(), bobs.step()) == (EACCES, 0)
        agent = agent_with(daemon, alices.pid)
        assert (agent.id, agent.identity) == ("bot", "assigned")
        assert set(agent.pids) == {alices.pid, child}


def test_a_new_user_or_cgroup_counts_without_an_exec(daemon, select, key):
    select({"match": {"user": "alice"}}, {"id": "job", "match": {"cgroup": "/jobs"}})
    for change, id in (lambda: become(ALICE), "bot"), (lambda: enter("jobs"), "job"):
        with Process(change, lambda: read(key)) as process:
            process.step()
            assert until(lambda: agent_with(daemon, process.pid)).id == id
            assert process.step() == EACCES


def test_a_container_is_governed_but_not_its_runtime(daemon, select, key, tmp):
    select({"match": {"cgroup": "**/docker-*.scope"}})
    root = tmp / "root"
    root.mkdir()
    shutil.copy("/run/guest/busybox", root / "true")
    assert spawn_in(CONTAINER, "cat", key) == 0
    assert not daemon.events(op="start")
    assert spawn_in(CONTAINER, "chroot", root, "/true") == 0
    assert [event["target"] for event in daemon.events(agent="bot", op="exec")] == [f"{root}/true"]


def test_a_quarantine_awaits_the_next_instance(daemon, select, bot):
    select({"match": {"program": bot}})
    daemon.call("quarantine", "bot")
    try:
        assert spawn(bot, "/dev/null").errno == EACCES
    finally:
        daemon.call("release", "bot")
    assert spawn(bot, "/dev/null") == 0


def test_selectors_hold_while_the_daemon_is_dead(daemon, select, bot, key):
    select({"match": {"program": bot}})
    daemon.stop(signal.SIGKILL)
    assert spawn(bot, key) == 1
    with subprocess.Popen([bot], stdin=subprocess.PIPE) as lasting:
        daemon.start()
        assert agent_with(daemon, lasting.pid).id == "bot"
    assert refusals(daemon) == [("bot", "key")]


def test_a_hung_daemon_delays_a_start_but_does_not_stop_it(daemon, select, bot, key):
    select({"match": {"program": bot}})
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert [spawn(bot, key), spawn(bot, "/dev/null")] == [1, 0]
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert refusals(daemon) == [("bot", "key")]


def test_govern_takes_a_known_program_at_once_unless_it_is_ignored(daemon, select, key, bot, tmp):
    signatures = make(tmp / "signatures.yaml", f"agents: {{acme: {{programs: {bot}}}}}")
    ungoverned = {"action": "govern", "profile": "bot", "signatures": signatures}
    select(ungoverned={**ungoverned, "ignore": [{"user": "bob"}]})
    assert [spawn(bot, key, user=uid) for uid in (ALICE, BOB)] == [1, 0]
    assert refusals(daemon) == [("acme", "key")]
    assert [event["state"] for event in daemon.events(op="discovery")] == ["ungoverned"]


def test_a_selector_may_not_take_in_the_daemon(daemon, select):
    with pytest.raises(Error, match="'bot' takes in the daemon itself"):
        select({"match": {"user": "root"}})


@pytest.mark.parametrize("action", ["flag", "kill-agent"])
def test_require_sdk_catches_an_agent_that_has_none(daemon, select, tmp, action):
    select(profiles={"test": {"require_sdk": {"within": "3s", "action": action}}})
    sdk = make(tmp / "site-packages/agent_assembly/__init__.py")

    def wrapped():
        code = f"open({str(sdk)!r}); import time; time.sleep(60)"
        os.execv("/usr/bin/python3", ["python3", "-IS", "-c", code])

    def with_helper():
        forked(lambda: enrol("helper", "test"))
        time.sleep(60)

    with daemon.agent(wrapped, id="good") as good, daemon.agent(with_helper, id="bare") as bare:
        good.start_step(), bare.start_step()
        [event] = until(lambda: daemon.events(rule="require_sdk"))
        assert (event["agent"], event["verdict"]) == ("bare", action.removesuffix("-agent"))
        assert good.is_alive()
        assert bare.is_alive() if action == "flag" else bare.wait() == Died(signal.SIGKILL)
