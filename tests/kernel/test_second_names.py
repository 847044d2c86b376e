"""A second name, link or mount never gains access that the first lacks."""

import os
import shutil
import subprocess
from errno import EACCES

import pytest

from tests.kernel import linux
from tests.kernel.harness import ALICE, Refused, attempt, deny_file, make, read, spawn, write

pytestmark = pytest.mark.hooks


@pytest.fixture
def vault(daemon, tmp):
    """A denied key with an allowed neighbour."""
    make(tmp / "top/keys/key"), make(tmp / "top/note")
    daemon.rules(deny_file(tmp / "top/keys/**"))
    return tmp / "top"


def pair(top):
    return read(f"{top}/keys/key"), read(f"{top}/note")


def test_symlinks_and_proc_links_lead_to_the_real_name(daemon, vault, tmp):
    def attempts():
        os.symlink(vault, tmp / "alias")
        handle = os.open(vault / "keys/key", os.O_PATH)
        os.chdir(vault)
        tops = [tmp / "alias", "/proc/self/cwd", f"/proc/self/root{vault}", "keys/.."]
        return list(map(pair, tops)), read(f"/proc/self/fd/{handle}")

    assert daemon.run(attempts) == ([(EACCES, 0)] * 4, EACCES)
    assert {target for _, target, _, _ in daemon.violations()} == {f"{vault}/keys/key"}


def test_a_symlink_in_the_rule(daemon, tmp):
    key = make(tmp / "real/key")
    (tmp / "alias").symlink_to("real")
    daemon.rules(deny_file(tmp / "alias/**"))
    assert daemon.run(lambda: read(key)) == EACCES


def test_hard_links_old_and_new(daemon, tmp):
    key, note = make(tmp / "keys/key"), make(tmp / "work/note")
    os.link(key, tmp / "work/old")
    daemon.rules(
        {"file": {"path": tmp / "work/**"}, "action": "allow"},
        deny_file(tmp / "keys/**", access="read"),
    )

    def attempts():
        links = [attempt(os.link, file, tmp / f"work/{file.name}2") for file in (key, note)]
        return read(tmp / "work/old"), links, read(tmp / "work/note2")

    assert daemon.run(attempts) == (EACCES, [EACCES, 0], 0)


def test_an_old_hard_link_to_a_denied_program(daemon, tmp):
    os.link(shutil.copy("/bin/true", tmp / "tool"), tmp / "old")
    daemon.rules({"exec": {"program": tmp / "tool"}, "action": "deny"})
    assert daemon.run(lambda: (spawn(tmp / "old"), spawn("true"))) == (Refused(EACCES), 0)


def test_no_rename_sheds_a_restriction(daemon, tmp):
    names = "top/keys/a", "top/keys/b", "top/other/c", "certs/x.pem", "certs2/x.pem", "ws/data/d"
    for name in *names, "pub/e":
        make(tmp / name)
    daemon.rules(
        {"file": {"path": tmp / "pub/**"}, "action": "allow"},
        deny_file(tmp / "top/keys/**", "**/*.pem", "${workspace}/data/**", access="read"),
    )
    cases = {
        ("top/keys/a", "top/a"): EACCES,
        ("top/keys", "top/free"): EACCES,
        ("top", "free"): EACCES,
        ("top/keys", "top/keys.pem"): EACCES,
        ("certs/x.pem", "certs/x.txt"): EACCES,
        ("certs2", "pub/certs"): EACCES,
        ("ws/data", "ws/free"): EACCES,
        ("ws", "free"): EACCES,
        ("top/keys/b", "top/keys/c"): 0,
        ("top/other", "top/moved"): 0,
        ("certs/x.pem", "certs/y.pem"): 0,
        ("certs", "elsewhere"): 0,
    }
    results = daemon.run(
        lambda: {(a, b): attempt(os.rename, tmp / a, tmp / b) for a, b in cases},
        workspace=str(tmp / "ws"),
    )
    assert results == cases


def test_no_rename_sheds_a_rule_on_a_program(daemon, tmp):
    tool = shutil.copy("/bin/true", tmp / "tool")
    daemon.rules({"exec": {"program": tool}, "action": "deny"})
    attempts = lambda: [attempt(change, tool, tmp / "x") for change in (os.link, os.rename)]  # noqa: E731
    assert daemon.run(attempts) == [EACCES, EACCES]


def test_a_prepared_tree_cannot_be_put_where_writes_are_denied(daemon, tmp):
    make(tmp / "prepared/rc")
    daemon.rules(deny_file(tmp / "conf/rc", access="write"))

    def attempts():
        os.symlink("prepared", tmp / "link")
        return [
            attempt(os.rename, tmp / "prepared", tmp / "conf"),
            attempt(os.symlink, "prepared", tmp / "conf"),
            attempt(os.rename, tmp / "link", tmp / "conf"),
            attempt(os.mkdir, tmp / "conf"),
        ]

    assert daemon.run(attempts) == [EACCES, EACCES, EACCES, 0]


def bind(vault, place):
    linux.mount(vault, place, flags=linux.BIND)
    return pair(place)


def clone_tree(vault, place):
    return pair(f"/proc/self/fd/{linux.call('open_tree', -100, vault, 1)}")


def chroot(vault, place):
    os.chroot(vault)
    return pair("")


def pivot(vault, place):
    linux.mount("none", place, "tmpfs")
    linux.mount(vault, place / "usr", flags=linux.BIND)
    os.chdir(place)
    linux.call("pivot_root", ".", ".")
    linux.call("umount2", ".", 2)
    return pair("/usr")


@pytest.mark.parametrize("uid", [0, ALICE])
def test_a_sandbox_is_bound_by_the_rules_on_what_it_mounted(daemon, vault, tmp, uid):
    for trick in bind, clone_tree, chroot, pivot:
        step = lambda: linux.enter_sandbox() or trick(vault, tmp / trick.__name__)  # noqa: B023, E731
        assert (trick, daemon.run(step, uid=uid)) == (trick, (EACCES, 0))
    assert [target for _, target, _, _ in daemon.violations()] == [f"{vault}/keys/key"] * 4


def test_a_sandbox_earns_no_allow_rule_by_its_own_mounts(daemon, tmp):
    (tmp / "trusted").mkdir()
    shutil.copy("/bin/true", tmp / "trusted/old")
    daemon.rules(
        {"exec": {"program": tmp / "trusted/*"}, "action": "allow"}, default={"exec": "deny"}
    )

    def attempts():
        linux.enter_sandbox()
        before = spawn(tmp / "trusted/old")
        linux.mount("none", tmp / "trusted", "tmpfs")
        return before, spawn(shutil.copy("/bin/true", tmp / "trusted/new"))

    assert daemon.run(attempts) == (0, Refused(EACCES))


def test_an_agent_cannot_mount_an_overlay_or_change_its_view(daemon, vault, tmp):
    subprocess.run(["modprobe", "overlay"], check=True)
    layers = f"lowerdir={vault}:{tmp / 'empty'}"
    (tmp / "empty").mkdir()

    def attempts():
        shared = attempt(linux.mount, vault, tmp / "bound", flags=linux.BIND)
        linux.enter_sandbox()
        return shared, attempt(linux.mount, "none", tmp / "merged", "overlay", 0, layers)

    assert daemon.run(attempts) == (EACCES, EACCES)
    assert [rule for *_, rule in daemon.violations()] == ["no-mounts"] * 2


def test_a_bind_mount_that_was_there_before(daemon, vault, tmp):
    linux.mount(vault, tmp / "bound", flags=linux.BIND)
    try:
        daemon.call("reload")
        assert daemon.run(lambda: pair(tmp / "bound")) == (EACCES, 0)
    finally:
        linux.call("umount2", tmp / "bound", 0)


def test_an_overlay_before_and_after_copy_up(daemon, tmp):
    make(tmp / "lower/keys/key"), make(tmp / "lower/note")
    (tmp / "upper").mkdir(), (tmp / "work").mkdir()
    merged = tmp / "merged"
    layers = f"lowerdir={tmp}/lower,upperdir={tmp}/upper,workdir={tmp}/work"
    linux.mount("none", merged, "overlay", 0, layers)
    try:
        daemon.rules(
            deny_file(merged / "keys/**"),
            {"file": {"path": merged / "**"}, "action": "allow"},
            default={"file": "deny"},
        )
        attempts = lambda: (*pair(merged), write(merged / "note"))  # noqa: E731
        assert daemon.run(attempts) == (EACCES, 0, 0)
        (merged / "keys/key").write_text("copied up")
        assert daemon.run(attempts) == (EACCES, 0, 0)
        assert daemon.violations() == [("read", f"{merged}/keys/key", "deny", "r0")] * 2
    finally:
        linux.call("umount2", merged, 0)


def test_rules_under_proc_hold_in_a_fresh_proc(daemon, tmp):
    daemon.rules(deny_file("/proc/uptime"))
    script = f"mount -t proc proc {tmp}; cat {tmp}/version && ! cat {tmp}/uptime"
    assert daemon.run(lambda: spawn("unshare", "-Urmpf", "sh", "-ec", script), uid=ALICE) == 0
    assert daemon.violations() == [("read", "/proc/uptime", "deny", "r0")]
