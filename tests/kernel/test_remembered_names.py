"""The sensor remembers directories, and must name a file as if it did not."""

import os
import subprocess
from errno import EACCES

from tests.kernel.harness import deny_file, make, read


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
