import os
import signal
import subprocess
import time
from errno import EACCES

import psutil
import pytest

from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import ForbiddenError, InputError, NotFoundError
from tests.kernel.harness import ALICE, BOB, Died, Process, deny_file, forked, make, read, until

pytestmark = pytest.mark.hooks

KILLED = Died(signal.SIGKILL)


def rule(name, *paths, **more):
    return {"id": name, **deny_file(*paths, **more)}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_sleeper(sub_agent=None):
    """A child that outlives the step that starts it."""
    ready, told = os.pipe()
    if not (pid := os.fork()):
        if sub_agent:
            enrol(sub_agent, "test")
        os.write(told, b".")
        time.sleep(600)
        os._exit(0)
    os.read(ready, 1)
    return pid


def test_who_asks_decides_the_id(daemon):
    daemon.rules()
    with (
        daemon.agent(lambda: enrol("helper", "test"), id="lead", team="blue") as lead,
        daemon.agent(id="lead", uid=ALICE) as claimant,
    ):
        helper = lead.step()
        found = [
            (r["id"], r["identity"], r["team"]) for r in (lead.record, helper, claimant.record)
        ]
    assert found == [
        ("lead", "assigned", "blue"),
        ("lead/helper", "claimed", "blue"),
        ("lead@alice", "claimed", None),
    ]
    assert helper["lineage"] == ["lead", "lead/helper"]


def test_a_claim_cannot_spell_anothers_id_or_an_unknown_profile(daemon):
    for id in "lead@bob", "lead/helper", "", "x" * 129, "lead\n":
        with pytest.raises(InputError, match="an ID must be"):
            daemon.agent(id=id, profile="baseline", uid=ALICE)
    with pytest.raises(InputError, match="no profile 'nope'"):
        daemon.agent(profile="nope")


def test_sub_agents_only_add_layers_to_a_depth_of_ten(daemon, tmp):
    files = [make(tmp / str(level)) for level in range(12)]
    profiles = {f"p{n}": {"rules": [rule("shut", file)]} for n, file in enumerate(files)}
    daemon.profiles(**profiles)

    def nest():
        for level in range(1, 11):
            record = enrol("sub", f"p{level}")
        return record["lineage"], list(map(read, files))

    with daemon.agent(nest, lambda: enrol("sub", "p11"), profile="p0") as agent:
        lineage, results = agent.step()
        assert len(lineage) == 11 and results == [EACCES] * 11 + [0]
        with pytest.raises(ForbiddenError, match="at most 10 deep"):
            agent.step()


def test_no_profile_or_workspace_loosens_a_sub_agent(daemon, tmp):
    inside, outside = make(tmp / "work/file"), make(tmp / "elsewhere/file")
    confined = [
        {"id": "work", "file": {"path": "${workspace}/**"}, "action": "allow"},
        rule("rest", tmp / "**"),
    ]
    daemon.profiles(test={"rules": confined}, off={"mode": "disabled"}, lax={"mode": "observe"})

    def escape():
        results = []
        for profile in "off", "lax", "test":
            enrol("sub", profile, workspace=str(tmp))
            results.append((read(inside), read(outside)))
        return results

    assert daemon.run(escape, workspace=str(inside.parent)) == [(0, EACCES)] * 3


def test_extends_without_and_modes(daemon, tmp):
    a, b, c = files = [make(tmp / name) for name in "abc"]
    allow_all = {"id": "all", "file": {"path": tmp / "*"}, "action": "allow"}
    daemon.profiles(
        base={"rules": [rule("a", a), rule("b", b, action="kill")]},
        child={"extends": "base", "without": "b", "rules": [rule("c", c), allow_all]},
        watching={"extends": "base", "mode": "observe"},
        off={"extends": "base", "mode": "disabled"},
    )
    results = {
        profile: daemon.run(lambda: list(map(read, files)), id=profile, profile=profile)
        for profile in ("child", "watching", "off")
    }
    assert results == {"child": [EACCES, 0, EACCES], "watching": [0, 0, 0], "off": [0, 0, 0]}
    observed = daemon.events(agent="watching", op="read")
    assert [(e["verdict"], e["enforced"]) for e in observed] == [("deny", False), ("kill", False)]
    assert not daemon.events(agent="off", op="read")


def test_an_observing_layer_hides_no_enforced_verdict(daemon, tmp):
    file = make(tmp / "file")
    daemon.profiles(
        test={"rules": [rule("mild", file, action="flag")]},
        watching={"mode": "observe", "rules": [rule("harsh", file)]},
    )
    assert daemon.run(lambda: enrol("sub", "watching") and read(file)) == 0
    events = daemon.events(target=file)
    assert [(e["rule"], e["enforced"]) for e in events] == [("mild", True), ("harsh", False)]


def test_ps_shows_the_tree_and_forgets_what_has_ended(daemon):
    daemon.rules()
    with daemon.agent(lambda: (start_sleeper(), start_sleeper("helper")), id="lead") as lead:
        child, helper = lead.step()
        agents = {a.id: (a.parent, sorted(a.pids)) for a in daemon.call("agents")}
        assert agents == {
            "lead": (None, sorted([lead.pid, child])),
            "lead/helper": ("lead", [helper]),
        }
    os.kill(child, signal.SIGKILL)
    until(lambda: [list(a.pids) for a in daemon.call("agents")] == [[], [helper]])
    os.kill(helper, signal.SIGKILL)
    until(lambda: not daemon.call("agents"))
    steps = [(e["op"], e["agent"]) for e in daemon.events() if e["op"] in ("start", "end")]
    steps = [step for step in steps if step[1].startswith("lead")]
    assert steps == [
        ("start", "lead"),
        ("start", "lead/helper"),
        ("end", "lead/helper"),
        ("end", "lead"),
    ]


def test_kill_takes_the_tree_and_nothing_else(daemon):
    daemon.rules()
    with (
        daemon.agent(lambda: (start_sleeper(), start_sleeper("helper")), id="lead") as lead,
        daemon.agent(id="other") as other,
    ):
        children = lead.step()
        killed = daemon.call("kill", "lead")
        assert (len(killed.instances), killed.processes) == (2, 3)
        assert lead.wait() == KILLED and all(map(is_gone, children)) and other.is_alive()


def test_kill_agent_takes_the_instance_with_its_sub_agents(daemon, tmp):
    file = make(tmp / "file")
    daemon.rules(deny_file(file, action="kill-agent"))
    steps = lambda: start_sleeper("helper"), lambda: forked(lambda: read(file)) and time.sleep(60)
    with daemon.agent(*steps) as offender, daemon.agent() as namesake:
        helper = offender.step()
        assert offender.step() == KILLED
        until(lambda: is_gone(helper))
        assert namesake.is_alive()


def test_a_timeout_ends_the_tree(daemon):
    daemon.rules()
    with daemon.agent(start_sleeper, timeout=3) as agent:
        child = agent.step()
        assert agent.wait() == KILLED
        until(lambda: is_gone(child))


def test_register_adopts_a_running_tree(daemon, tmp):
    key = make(tmp / "key")
    daemon.rules(deny_file(key))
    script = f"(read go; cat {key}; echo child $?) <&0 & echo ready; wait; cat {key}; echo $?"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-c", script], **pipes) as shell:
        assert shell.stdout.readline() == "ready\n"
        assert daemon.call("register", pid=shell.pid, id="late", profile="test").id == "late"
        assert shell.communicate("go\n")[0] == "child 1\n1\n"


def test_register_refuses_what_is_not_to_be_had(daemon):
    for pid, error in (1, InputError), (daemon.process.pid, InputError), (2**22, NotFoundError):
        with pytest.raises(error):
            daemon.call("register", pid=pid, id="x")
    assert not daemon.call("agents")


def test_a_user_reaches_only_their_own(daemon, tmp, as_user):
    key = make(tmp / "key")
    daemon.rules(deny_file(key))
    with (
        daemon.agent(lambda: read(key), uid=ALICE) as hers,
        daemon.agent(lambda: read(key), uid=BOB) as his,
        Process(os.getpid, uid=BOB) as bobs,
        Process(os.getpid, uid=ALICE) as alices,
    ):
        for process in hers, his, bobs, alices:
            process.step()
        answers = as_user(
            ALICE,
            "[agent.id for agent in api.agents()]",
            "sorted({json.loads(line)['agent'] for batch in api.events() for line in batch"
            f" if b'{key}' in line}})",
            "api.kill('tester@bob')",
            "api.reload()",
            f"api.register(pid={bobs.pid}, id='x')",
            f"api.register(pid={alices.pid}, id='x').id",
            "api.kill('tester@alice').processes",
        )
        assert answers == [
            ["tester@alice"],
            ["tester@alice"],
            "NotFoundError",
            "ForbiddenError",
            "ForbiddenError",
            "x@alice",
            1,
        ]
        assert his.is_alive() and hers.wait() == KILLED


def test_an_agent_has_no_use_of_the_api_in_any_mode(daemon, as_user):
    daemon.profiles(test={}, lax={"mode": "disabled"})
    calls = ["enrol('a', 'lax') and 0", "api.agents()", "enrol('b', 'test') and 0", "api.status()"]
    assert as_user(0, *calls) == [0, "ForbiddenError", 0, "ForbiddenError"]
