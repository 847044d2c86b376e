import random

from ebpf_agent.cli.policy_offline import compile_file
from ebpf_agent.drafting.history import Binding, Entry, timestamp
from ebpf_agent.drafting.judge import Judge
from ebpf_agent.policy import walker
from tests.globs import random_paths, random_pattern
from tests.unit.api.conftest import daemon, run_dir  # noqa: F401 (fixtures)

NO_DATA = "file: {path: /srv/data/**}, action: deny"
DENIED = {"verdict": "deny", "rule": "old"}


def test_changes_by_rule_and_agent(log, sim, command, tmp_path):
    log.start("one")
    log.add("read", "/srv/data/a", "/srv/fine", count=2)
    log.add("read", "/srv/data/same", "/srv/opened", **DENIED)
    log.start("two")
    log.add("write", "/srv/data/\x1b[2J\n")
    result = sim(NO_DATA)
    assert result.status == 1
    assert result.changes == [
        ("allow", "deny", "r0", "one", 2),
        ("allow", "deny", "r0", "two", 1),
        ("deny", "allow", None, "one", 1),
    ]
    assert result.doubts == {"unrecorded-reads": 1, "after-refusal": 4, "after-admission": 1}
    text = command("sim", tmp_path / "new.yaml", "--events", log.path).stdout
    assert "3 new denials, 1 other change" in text and "new.yaml:5)" in text
    assert r"event 7: write '/srv/data/\x1b[2J\n'" in text


def test_only_a_new_refusal_fails(log, sim):
    log.start()
    log.add("read", "/srv/data/a", **DENIED | {"enforced": False})
    assert (sim(NO_DATA, mode="observe").changes, sim(NO_DATA).status) == ([], 1)
    flagged = sim("file: {path: /srv/**}, action: flag")
    assert (flagged.status, flagged.changes) == (0, [("(deny)", "flag", "r0", "bot", 1)])


def test_the_two_events_of_one_operation_count_once(log, sim):
    log.start()
    log.add("read", "/srv/data/a", verdict="flag")
    log.add("read", "/srv/data/a", time=log.time, **DENIED | {"enforced": False})
    assert sim(NO_DATA).changes == [("(deny)", "deny", "r0", "bot", 1)]


def test_each_layer_has_its_own_workspace_from_when_it_is_bound(log, sim):
    parent = log.start(workspace="/srv/a")
    log.start("bot/helper", "q", workspace="/srv/b", parent=parent)
    log.add("write", "/srv/a/x", "/srv/b/x", "/srv/a/y", "/srv/b/y")
    log.resume(parent)
    log.add("write", "/srv/a/y")
    log.add(
        "bind", "p", more={"layers": [*parent["layers"], {"profile": "q", "workspace": "/srv/a"}]}
    )
    log.add("write", "/srv/a/y")
    more = "q: {rules: {id: q0, file: {path: '${workspace}/y'}, action: deny}}"
    result = sim("file: {path: '${workspace}/x'}, action: deny", more=more)
    assert {(c["rule"], e["id"]) for c in result.groups for e in c["examples"]} == {
        ("r0", 3),
        ("q0", 6),
        ("q0", 9),
    }


def test_another_profile_also_binds_sub_agents(log, sim, command, tmp_path):
    parent = log.start(profile="watch")
    log.start("bot/helper", "baseline", parent=parent)
    log.add("read", "/srv/data/a")
    assert sim(NO_DATA, options=["--profile", "p"]).changes[0][3] == "bot/helper"
    result = command("sim", tmp_path / "new.yaml", "--events", log.path)
    assert (result.exit_code, "lacks the profile watch" in result.stderr) == (2, True)


def test_a_run_that_started_before_since(log, sim):
    log.start(workspace="/srv")
    log.add("read", "/srv/early", "/srv/late")
    since = ["--since", timestamp(log.time)]
    result = sim("file: {path: '${workspace}/*'}, action: deny", options=since)
    assert (result.replayed, result.groups[0]["examples"][0]["target"]) == (1, "/srv/late")


def test_the_daemons_log_gives_earlier_starts_and_the_hosts_gaps(daemon, command, tmp_path):  # noqa: F811
    layers = [{"profile": "p", "workspace": "/srv"}]
    daemon.happen(op="start", target="p", more={"layers": layers}, time=10**18)
    daemon.happen(target="/srv/early", time=10**18)
    daemon.happen(target="/srv/late\udcff")
    daemon.happen(target="/srv/others", agent="other", lineage=("other",))
    daemon.happen(op="gap", count=4, agent="", lineage=(), owner=None)
    rule = "{id: a, file: {path: '${workspace}/*'}, action: deny}"
    (file := tmp_path / "new.yaml").write_text(f"version: 1\nprofiles: {{p: {{rules: {rule}}}}}")
    result = command("sim", file, "--agent", "lead", "--since", "7d")
    assert (result.exit_code, "1 new denial," in result.stdout) == (1, True)
    assert r"/srv/late\xff" in result.stdout and "4 events lost in gaps" in result.stdout


MARKING = "file: {path: /srv/data/**, access: read}, action: allow, mark: data"
NO_UPLOAD = "connect: {port: 443}, when_marked: data, action: deny"


def test_marks_are_set_in_order_and_shared_by_one_tree(log, sim):
    parent = log.start()
    log.add("connect", "192.0.2.1:443")
    stranger = log.start()
    log.start("bot/helper", parent=parent)
    log.add("read", "/srv/data/a")
    log.resume(stranger)
    log.add("connect", "192.0.2.2:443")
    log.resume(parent)
    log.add("connect", "192.0.2.3:443")
    for options in [], ["--since", timestamp(log.time)]:
        result = sim(MARKING, NO_UPLOAD, options=options)
        assert [e["target"] for c in result.groups for e in c["examples"]] == ["192.0.2.3:443"]
        assert result.doubts["repeats"] == 1


def test_an_observers_mark_refuses_nothing(log, sim):
    log.start("bot/helper", "q", parent=log.start())
    log.add("read", "/srv/data/a")
    log.add("connect", "192.0.2.1:443")
    for mode, status in ("enforce", 1), ("observe", 0):
        more = f"q: {{mode: {mode}, rules: {{id: a, {MARKING}}}}}"
        assert sim(NO_UPLOAD, more=more).status == status


def test_a_mark_whose_read_was_not_recorded(log, sim):
    log.start()
    log.add("mark", "/srv/data/a", more={"mark": "data"})
    log.add("connect", "192.0.2.1:443", **DENIED)
    assert sim(MARKING, NO_UPLOAD).changes == []
    moved = sim(MARKING.replace("/srv/data", "/srv/new"), NO_UPLOAD)
    assert moved.changes == [("deny", "allow", None, "bot", 1)]


def test_an_answer_stands_only_for_the_rule_that_asked(log, sim):
    log.start()
    log.add("read", "/srv/data/a", verdict="deny", rule="r0", decider="human")
    log.add("connect", "192.0.2.1:443")
    log.add("read", "/srv/data/b")
    result = sim(MARKING.replace("allow", "ask"), NO_UPLOAD)
    assert (result.status, result.changes) == (0, [("allow", "ask", "r0", "bot", 1)])
    assert result.doubts["decider"] == 1


def test_it_says_what_the_log_could_not_tell(log, sim):
    log.add("read", "/srv/a", instance="lost")
    log.start()
    log.add("exec", "/usr/bin/curl", args=["curl", "--token=[REDACTED]"])
    log.add("exec", "/usr/bin/curl", args=["curl", "long"], truncated=True)
    log.add("exec", "/usr/bin/python3.11", args=["python3"])
    log.add("connect", "192.0.2.1:443", "192.0.2.53:53")
    log.add("connect", "raw socket", **DENIED)
    log.add("gap", "", count=7, agent="", instance="", lineage=())
    log.add("retention", "", more={"removed": 9}, agent="", instance="", lineage=())
    log.add("exec", "/usr/bin/pip", args=["pip"])
    result = sim(
        "exec: {args: [--token=x]}, action: deny",
        "exec: {program: '**/python3'}, action: flag",
        "exec: {program: '**/pip'}, action: review, decider: gate",
        "connect: {host: example.com}, action: flag",
        "file: {path: /srv/data/**}, by_program: /usr/bin/cat, action: deny",
    )
    assert result.doubts == {
        "no-start": 1,
        "not-for-rules": 1,
        "unrecorded-reads": 1,
        "gaps": 7,
        "retention": 9,
        "hidden-text": 2,
        "invoked-path": 1,
        "unknown-host": 1,
        "resolver": 1,
        "decider": 1,
        "callers": 1,
    }


def test_the_same_policy_changes_nothing(log, sim):
    log.start()
    log.add("read", "/srv/a")
    log.add("exec", "/usr/bin/pip", args=["pip"], decider="gate", rule="r0")
    log.add("exec", "/usr/bin/pip", args=["pip"], decider="gate", rule="r0", verdict="kill")
    log.add("connect", "example.com", host="example.com", **DENIED)
    log.add("read", "/srv/state/log", profile="self-protection", **DENIED)
    log.add("listen", "/tmp/tmux-1000/own")
    log.add("connect", "/tmp/tmux-1000/own")
    log.add("connect", "/tmp/tmux-1000/other", **DENIED)
    log.add("from-a-later-version", "x", more={"unheard-of": [1]})
    rule = "exec: {program: '**/pip'}, action: review, decider: gate"
    result = sim(rule, extends="baseline", default="{connect: deny}")
    assert (result.status, result.changes, result.doubts) == (0, [], {})


def test_remembered_verdicts_are_the_walkers(tmp_path):
    rng = random.Random(1)
    rules = [
        f"{{id: r{n}, file: {{path: '{random_pattern(rng, root)}'}}, action: {action}}}"
        for n, root in enumerate(["/t", "${workspace}", "/t/a", "${workspace}"] * 4 + ["**"])
        for action in [rng.choice(["allow", "flag", "deny"])]
    ]
    (file := tmp_path / "p.yaml").write_text(
        f"{{version: 1, profiles: {{p: {{rules: [{', '.join(reversed(rules))}]}}}}}}"
    )
    compiled = compile_file(file)[1]
    judge, seen = Judge(compiled), set()
    for path in ["/", "/t", "/t/a", *random_paths(rng, "/t", 600)]:
        for workspace in None, "/", "/t", "/t/a":
            verdict = judge.verdict(Binding("p", workspace), Entry("", "read", target=path))
            assert verdict == walker.check(compiled, "p", "read", path, workspace=workspace)
            seen.add(verdict.rule)
    assert len(seen) > 4
