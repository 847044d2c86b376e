"""The sensor remembers directories, and must judge a file as if it did not."""

import os
import random
import stat
import subprocess
from contextlib import suppress
from errno import EACCES
from itertools import count

import pytest

from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.policy.compiler import compile_policy
from ebpf_agent.policy.loader import load
from ebpf_agent.policy.walker import check
from tests import globs
from tests.kernel import linux
from tests.kernel.harness import Process, deny_file, make, read

pytestmark = pytest.mark.hooks


def test_a_new_directory_below_a_remembered_one(daemon, tmp):
    names = ["a/open/f", "a/keys/f", "a/keys/g", "a/other/f", "a/keys/deep/f", "a/x/id.pem", "a/f"]
    files = [make(tmp / name) for name in names]
    daemon.rules(deny_file(f"{tmp}/a/keys/**"), deny_file("**/x/*.pem"))
    shut = [each for each in files if "keys" in each.parts or each.suffix]
    assert daemon.run(lambda: [each for each in files * 2 if read(each) == EACCES]) == shut * 2
    assert {target for _, target, *_ in daemon.violations()} == set(map(str, shut))


def test_what_is_remembered_ends_with_a_rename(daemon, tmp):
    for name in "a/b/seen/f", "a/b/unseen/f":
        make(tmp / name)
    (tmp / "keys").mkdir()
    daemon.rules(deny_file(f"{tmp}/keys/**"))

    def visit(*names):
        return lambda: [read(name) for name in names]

    both = visit("seen/f", "unseen/f")
    with daemon.agent(lambda: os.chdir(tmp / "a/b"), visit("seen/f"), both, both, both) as agent:
        agent.step()
        assert agent.step() == [0]
        (tmp / "a").rename(tmp / "keys/a")
        assert agent.step() == [EACCES] * 2
        (tmp / "keys/a").rename(tmp / "a")
        assert agent.step() == [0] * 2
        (tmp / "a").rename(tmp / "keys/a")
        assert agent.step() == [EACCES] * 2


@pytest.mark.parametrize("name", ["open/id.pem", "keys/f"])
def test_what_is_remembered_of_a_file_ends_when_it_moves(daemon, tmp, name):
    plain, moved = make(tmp / "open/f"), tmp / name
    (tmp / "keys").mkdir()
    daemon.rules(deny_file(f"{tmp}/keys/**", "**/*.pem"))
    with plain.open() as file:
        again = lambda: [read(f"/proc/self/fd/{file.fileno()}") for _ in range(3)]  # noqa: E731
        with daemon.agent(*[again] * 4) as agent:
            for old, new, verdict in [(plain, moved, 0), (moved, plain, EACCES)] * 2:
                assert agent.step() == [verdict] * 3
                old.rename(new)


def test_a_file_that_changes_places_with_a_directory(daemon, tmp):
    make(tmp / "open/a/f")
    plain = make(tmp / "keys/a")
    daemon.rules(deny_file(f"{tmp}/keys/**"))
    steps = lambda: os.chdir(tmp / "open/a"), *[lambda: (read("f"), read("f"))] * 2
    with daemon.agent(*steps) as agent:
        agent.step()
        assert agent.step() == (0, 0)
        linux.exchange(plain, tmp / "open/a")
        assert agent.step() == (EACCES, EACCES)


def test_a_mounted_file_that_is_moved_from_another_namespace(daemon, tmp):
    source, point = make(tmp / "source"), make(tmp / "open/f")
    (tmp / "keys").mkdir()
    daemon.rules(deny_file(f"{tmp}/keys/**"))
    with Process(linux.own_mounts, lambda: point.rename(tmp / "keys/f")) as mover:
        mover.step()
        subprocess.run(["mount", "--bind", source, point], check=True)
        try:
            with point.open() as file:
                again = lambda: [read(f"/proc/self/fd/{file.fileno()}") for _ in range(3)]  # noqa: E731
                with daemon.agent(again, again) as agent:
                    assert agent.step() == [0] * 3
                    mover.step()
                    assert agent.step() == [EACCES] * 3
        finally:
            subprocess.run(["umount", "--lazy", "--quiet", point, tmp / "keys/f"], check=False)


def test_a_file_that_moves_to_and_fro_leaves_no_wrong_memory(daemon, tmp):
    """Of either directory, whose other files are read meanwhile."""
    names = [make(tmp / "open/f"), tmp / "keys/f"]
    keys, plain = ([make(tmp / f"{d}/{n}") for n in range(300)] for d in ("keys", "open"))
    daemon.rules(deny_file(f"{tmp}/keys/**"))

    def shuttle():
        for turn in count():
            names[turn % 2].rename(names[~turn % 2])
            if not turn % 8:
                (tmp / "spare").mkdir()
                (tmp / "spare").rmdir()  # so that directories are learnt again

    def visit():
        again = f"/proc/self/fd/{file.fileno()}"
        return {
            (read(again), read(key), read(again), read(other))[1::2]
            for key, other in zip(keys * 3, plain * 3, strict=True)
        }

    with names[0].open() as file, Process(shuttle) as mover:
        mover.start_step()
        assert daemon.run(visit) == {(EACCES, 0)}
        assert mover.is_alive()


def test_a_mount_that_is_moved(daemon, tmp):
    for name in "open", "keys":
        (tmp / name).mkdir()
    daemon.rules(deny_file(f"{tmp}/keys/**"))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp / "open"], check=True)
    for name in "seen/f", "unseen/f":
        make(tmp / "open" / name)
    steps = lambda: os.chdir(tmp / "open"), lambda: read("seen/f")
    try:
        with daemon.agent(*steps, lambda: [read("seen/f"), read("unseen/f")]) as agent:
            agent.step()
            assert agent.step() == 0
            subprocess.run(["mount", "--move", tmp / "open", tmp / "keys"], check=True)
            assert agent.step() == [EACCES] * 2
    finally:
        subprocess.run(["umount", "--lazy", "--quiet", tmp / "open", tmp / "keys"], check=False)


@pytest.mark.parametrize("seed", range(8))
def test_a_sub_agent_with_another_workspace_reads_in_any_order(daemon, tmp, seed):
    rng = random.Random(seed)
    workspaces = [tmp / "w", tmp / rng.choice(["w", "w/a", "v"])]
    roots = [tmp, *workspaces]
    paths = []
    for root in roots:
        root.mkdir(parents=True, exist_ok=True)
    for path in (path for root in roots for path in globs.random_paths(rng, root, 80)):
        with suppress(OSError):  # another root has made it something else
            paths.append(str(make(path)))
    paths += sorted({path.rpartition("/")[0] for path in paths})
    rng.shuffle(paths)

    def rule(number):
        pattern = globs.random_pattern(rng, rng.choice([*roots, "**", *["${workspace}"] * 3]))
        file = {"path": pattern + "/a" * rng.randrange(2), "access": rng.choice(["read", "write"])}
        return {"id": f"r{number}", "file": file, "action": rng.choice(["allow", "deny"])}

    last = {"id": "last", **deny_file("${workspace}/b/**")}
    layers = {name: {"rules": [*map(rule, range(5)), last]} for name in ("test", "inner")}
    daemon.profiles(**layers)
    policy = load(daemon.policy_file)
    compiled = compile_policy(policy, {name: n for n, name in enumerate(policy.profiles)})
    expected = {
        path
        for path in paths
        for name, workspace in zip(layers, workspaces, strict=True)
        if check(compiled, name, "read", path, workspace=workspace).refused
    }

    def work():
        enrol("inner", "inner", workspace=str(workspaces[1]))
        return {path for path in paths if read(path) == EACCES}

    assert daemon.run(work, workspace=str(workspaces[0])) == expected
    assert expected and expected != set(paths)


def test_an_allowed_neighbour_does_not_speak_for_a_second_link(daemon, tmp):
    key, plain = make(tmp / "keys/id"), [make(tmp / f"open/{n}") for n in range(3)]
    (tmp / "open/key").hardlink_to(key)
    (tmp / "open/twin").hardlink_to(plain[0])
    daemon.rules(deny_file(tmp / "keys/**"))
    names = [*plain, tmp / "open/key", tmp / "open/twin"]
    assert daemon.run(lambda: list(map(read, names))) == [0, 0, 0, EACCES, 0]


def test_an_allowed_neighbour_does_not_speak_for_a_disk(daemon, tmp):
    plain = [make(tmp / str(n)) for n in range(3)]
    os.mknod(tmp / "disk", stat.S_IFBLK | 0o600, os.makedev(7, 0))
    daemon.rules()
    assert read(tmp / "disk") != EACCES
    assert daemon.run(lambda: list(map(read, [*plain, tmp / "disk"]))) == [0, 0, 0, EACCES]


def test_what_is_remembered_ends_with_a_mark_or_a_reload(daemon, tmp):
    names = iter([make(tmp / f"later/{n}") for n in range(9)])
    secret = make(tmp / "secret")
    marking = {"file": {"path": secret}, "action": "allow", "mark": "seen"}

    def visit():
        return [read(next(names)) for _ in range(3)]

    daemon.rules(marking, deny_file(tmp / "later/*", when_marked="seen"))
    with daemon.agent(visit, lambda: read(secret), visit) as agent:
        assert [agent.step() for _ in range(3)] == [[0] * 3, 0, [EACCES] * 3]
    with daemon.agent(visit, visit) as agent:
        assert agent.step() == [0] * 3
        daemon.rules(deny_file(tmp / "later/*"))
        assert agent.step() == [EACCES] * 3


def test_each_new_file_is_recorded_where_reads_are(daemon, tmp):
    names = [make(tmp / f"a/{n}") for n in range(5)]
    daemon.profiles(test={}, inner={"record": ["read"]})
    daemon.run(lambda: (enrol("inner", "inner"), list(map(read, names))))
    assert {event["target"] for event in daemon.events(op="read")} >= set(map(str, names))
