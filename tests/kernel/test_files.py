import os
import random
from errno import EACCES
from pathlib import Path

import pytest

from ebpf_agent.policy.compiler import compile_policy
from ebpf_agent.policy.loader import load
from ebpf_agent.policy.walker import check
from tests import globs
from tests.kernel import linux
from tests.kernel.harness import ALICE, attempt, deny_file, make, read, spawn, write

pytestmark = pytest.mark.hooks


def test_the_expected_sensor_was_chosen(daemon):
    assert daemon.call("status").sensor == os.environ["EXPECTED_SENSOR"]


def test_a_denied_read_fails_and_is_recorded_in_full(daemon, tmp):
    key, note = make(tmp / "keys/prod.pem"), make(tmp / "note")
    policy = daemon.rules(deny_file(tmp / "keys/**", reason="Not for agents.")).policy
    with daemon.agent(lambda: (read(key), read(note)), uid=ALICE, team="blue") as agent:
        assert agent.step() == (EACCES, 0)
    [event] = daemon.events(verdict="deny")
    assert event.pop("id") and event.pop("time") and event.pop("node")
    assert event == {
        "agent": "tester@alice",
        "instance": agent.record["instance"],
        "lineage": ["tester@alice"],
        "team": "blue",
        "pid": agent.pid,
        "ppid": os.getpid(),
        "uid": ALICE,
        "program": os.path.realpath("/proc/self/exe"),
        "op": "read",
        "target": str(key),
        "verdict": "deny",
        "enforced": True,
        "rule": "r0",
        "reason": "Not for agents.",
        "policy": policy,
        "count": 1,
        "owner": ALICE,
        "profile": "test",
        "source": f"{daemon.policy_file}:5",
    }


def test_bystanders_are_neither_refused_nor_recorded(daemon, tmp):
    key = make(tmp / "key")
    daemon.rules(deny_file(key), record=["read", "exec"])
    with daemon.agent():
        assert (read(key), spawn("cat", key)) == (0, 0)
    assert not daemon.events(target=key)


WRITES = {
    "open": lambda file: os.open(file, os.O_WRONLY),
    "append": lambda file: os.open(file, os.O_RDWR | os.O_APPEND),
    "open to truncate": lambda file: os.open(file, os.O_RDONLY | os.O_TRUNC),
    "create": lambda file: os.open(file.with_name("new"), os.O_WRONLY | os.O_CREAT),
    "tmpfile": lambda file: os.open(file.parent, os.O_WRONLY | os.O_TMPFILE),
    "truncate": lambda file: os.truncate(file, 1),
    "unlink": os.unlink,
    "mkdir": lambda file: os.mkdir(file.with_name("new")),
    "rmdir": lambda file: os.rmdir(file.with_name("empty")),
    "mkfifo": lambda file: os.mkfifo(file.with_name("new")),
    "symlink": lambda file: os.symlink("x", file.with_name("new")),
    "link to": lambda file: os.link(file, file.parent.with_suffix(".link")),
    "link in": lambda file: os.link(file.parent.with_suffix(".spare"), file.with_name("new")),
    "rename away": lambda file: os.rename(file, file.parent.with_suffix(".moved")),
    "rename onto": lambda file: os.rename(file.parent.with_suffix(".spare"), file),
    "chmod": lambda file: os.chmod(file, 0o600),
    "fchmod": lambda file: os.fchmod(os.open(file, os.O_RDONLY), 0o600),
    "chown": lambda file: os.chown(file, ALICE, ALICE),
    "setxattr": lambda file: os.setxattr(file, "trusted.x", b"y"),
}


def snapshot(directory):
    return {
        path.name: (status.st_mode, status.st_uid, status.st_size, status.st_nlink)
        for path in directory.iterdir()
        for status in [path.lstat()]
    }


def test_every_kind_of_write_is_refused_and_changes_nothing(daemon, tmp):
    daemon.rules(deny_file(tmp / "*/shut/**", access="write"))
    for kind, change in WRITES.items():
        files = [make(tmp / kind / side / "file") for side in ("shut", "open")]
        for file in files:
            file.with_name("empty").mkdir()
            make(file.parent.with_suffix(".spare"))
        before = snapshot(files[0].parent)
        results = daemon.run(lambda: [attempt(change, file) for file in files])  # noqa: B023
        assert (kind, results) == (kind, [EACCES, 0])
        assert snapshot(files[0].parent) == before
    refused = {Path(target).parts[3] for _, target, _, _ in daemon.violations()}
    assert refused == WRITES.keys()


def test_access_tells_reads_from_writes(daemon, tmp):
    secret, record = make(tmp / "secret"), make(tmp / "record")
    daemon.rules(deny_file(secret, access="read"), deny_file(record, access="write"))
    results = daemon.run(lambda: [read(secret), write(secret), read(record), write(record)])
    assert results == [EACCES, 0, 0, EACCES]


def test_the_first_match_wins_and_then_the_default(daemon, tmp):
    files = [make(tmp / name) for name in ("a/public", "a/private", "b/other", "c/other")]
    daemon.rules(
        {"file": {"path": tmp / "a/public"}, "action": "allow"},
        deny_file(tmp / "a/**"),
        {"file": {"path": [tmp / "a/**", tmp / "b/**"]}, "action": "flag"},
        default={"file": "deny"},
    )
    assert daemon.run(lambda: list(map(read, files))) == [0, EACCES, 0, EACCES]
    assert [(verdict, rule) for *_, verdict, rule in daemon.violations()] == [
        ("deny", "r1"),
        ("flag", "r2"),
        ("deny", "default.file"),
    ]


def descend(directory, components):
    os.chdir(directory)
    for component in components:
        attempt(os.mkdir, component)
        os.chdir(component)


@pytest.mark.parametrize("width", [1, 250])
def test_paths_are_judged_whole_up_to_the_limit(daemon, tmp, width):
    daemon.rules(deny_file("**/*.pem", access="read"))
    room = 4095 - len(f"{tmp}/.pem")
    components = ["d" * width] * ((room - 1) // (width + 1))
    stem = "k" * (room - len(components) * (width + 1))

    def at_the_limit():
        descend(tmp, components)
        return [
            attempt(os.mknod, stem + end) or read(stem + end) for end in (".pem", ".txt", ".text")
        ]

    assert daemon.run(at_the_limit) == [EACCES, 0, EACCES]
    denied, unresolved = daemon.violations()
    assert len(denied[1]) == 4095 and denied[3] == "r0"
    assert unresolved[3] == "unresolved"


def test_workspace_is_each_instances_own(daemon, tmp):
    one, two, longer = (make(tmp / name / "file") for name in ("one", "two", "one-more"))
    daemon.rules({"file": {"path": "${workspace}/**"}, "action": "allow"}, default={"file": "deny"})

    def reads():
        return [read(one), read(two), read(longer), read(one.parent)]

    assert daemon.run(reads, workspace=str(one.parent)) == [0, EACCES, EACCES, 0]
    assert daemon.run(reads, workspace=str(two.parent)) == [EACCES, 0, EACCES, EACCES]
    assert daemon.run(reads, workspace="/") == [0, 0, 0, 0]


def test_workspace_defaults_to_the_directory_unless_that_is_a_home(daemon, tmp, monkeypatch):
    daemon.rules()
    for directory, expected in (tmp, str(tmp)), ("/", None), ("/home/alice", None):
        monkeypatch.chdir(directory)
        with daemon.agent() as agent:
            assert agent.record["workspace"] == expected


def test_allowed_files_are_recorded_once_an_instance_as_asked(daemon, tmp):
    file = make(tmp / "file")

    def touch():
        for _ in range(3):
            read(file), write(file), os.rename(make(tmp / "a"), tmp / "b")

    daemon.rules()
    daemon.run(touch)
    assert [(e["op"], e["count"]) for e in daemon.events(target=file)] == [("write", 1)]
    daemon.rules(record=["read"])
    daemon.run(touch)
    assert [e["op"] for e in daemon.events(target=file)] == ["write", "read"]


def test_repeated_violations_are_all_counted(daemon, tmp):
    file = make(tmp / "file")
    daemon.rules({"file": {"path": file}, "action": "flag"})
    assert daemon.run(lambda: {read(file) for _ in range(500)}) == {0}
    assert sum(event["count"] for event in daemon.events(verdict="flag")) == 500


def test_a_remembered_verdict_does_not_outlive_a_rename_or_a_reload(daemon, tmp):
    file, other = make(tmp / "open/deep/file"), make(tmp / "other")
    daemon.rules(deny_file(tmp / "shut/**"))
    steps = [lambda: (read(file), read(other)), lambda: read(tmp / "shut/deep/file")]
    with daemon.agent(*steps, lambda: read(other), lambda: read(other)) as agent:
        assert agent.step() == (0, 0)
        (tmp / "open").rename(tmp / "shut")
        assert [agent.step(), agent.step()] == [EACCES, 0]
        daemon.rules(deny_file(other))
        assert agent.step() == EACCES


def test_a_remembered_directory_does_not_outlive_a_mount_or_its_removal(daemon, tmp):
    make(tmp / "open/a"), make(tmp / "shut/b")
    daemon.rules(deny_file(tmp / "shut/**", tmp / "*/hooks/*", access="read"))

    def recreate():
        for name in ["harmless", "hooks"] * 20:
            file = make(tmp / "open" / name / "file")
            yield read(file)
            file.unlink(), file.parent.rmdir()

    steps = lambda: list(recreate()), lambda: read(tmp / "open/a"), lambda: read(tmp / "open/b")
    with daemon.agent(*steps) as agent:
        assert [agent.step(), agent.step()] == [[0, EACCES] * 20, 0]
        linux.mount(tmp / "shut", tmp / "open", flags=linux.BIND)
        try:
            daemon.call("reload")
            assert agent.step() == EACCES
        finally:
            linux.call("umount2", tmp / "open", 0)


def test_names_that_are_not_text_survive(daemon, tmp):
    odd = make(tmp / os.fsdecode(b"\xff\n\x1b[31m.pem"))
    daemon.rules(deny_file(tmp / "*.pem"))
    assert daemon.run(lambda: read(odd)) == EACCES
    assert daemon.violations() == [("read", str(odd), "deny", "r0")]


@pytest.mark.parametrize("seed", range(6))
def test_kernel_walker_and_glob_library_agree(daemon, tmp, seed):
    rng = random.Random(seed)
    paths = [str(make(path)) for path in globs.random_paths(rng, tmp, 150)]
    roots = [tmp, tmp, "**", "${workspace}"]
    rules = [
        (globs.random_pattern(rng, rng.choice(roots)), rng.choice(["allow", "deny"]))
        for _ in range(12)
    ]
    rules.sort(key=lambda rule: -len(rule[0].replace("*", "").rpartition(str(tmp))[2]))
    daemon.rules(*({"file": {"path": pattern}, "action": action} for pattern, action in rules))

    def by_library(path):
        spelled = ((pattern.replace("${workspace}", str(tmp)), action) for pattern, action in rules)
        return next((a for p, a in spelled if globs.matches(p, path)), "allow") == "deny"

    policy = load(daemon.policy_file)
    compiled = compile_policy(policy, {name: n for n, name in enumerate(policy.profiles)})
    by_walker = [check(compiled, "test", "read", p, workspace=tmp).refused for p in paths]
    by_kernel = daemon.run(lambda: [read(p) == EACCES for p in paths], workspace=str(tmp))
    assert by_kernel == by_walker == list(map(by_library, paths))
    assert len(set(by_kernel)) == 2
