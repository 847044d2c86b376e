import os

import pytest

from ebpf_agent.errors import InputError
from ebpf_agent.policy import globs, loader
from ebpf_agent.policy.loader import links
from ebpf_agent.policy.loader.mounts import Mounts

MOUNTINFO = rb"""
1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 8:1 /srv/keys /mnt/my\040keys rw - ext4 /dev/sda1 rw
3 1 8:1 /home/a/.ssh/key /mnt/key* rw - ext4 /dev/sda1 rw
4 1 8:1 /covered /mnt/uncovered rw - ext4 /dev/sda1 rw
5 1 0:20 / /covered rw - tmpfs tmpfs rw
6 1 0:5 / /dev rw - devtmpfs udev rw
7 1 0:5 /null /masked rw - devtmpfs udev rw
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    path = tmp_path / "home"
    path.mkdir()
    monkeypatch.setattr(loader, "login_homes", lambda: {globs.split(bytes(path))})
    return path


def test_a_restrictive_rule_matches_every_spelling(rules, tmp_path):
    (tmp_path / "usr/bin").mkdir(parents=True)
    (tmp_path / "bin").symlink_to("usr/bin")
    (tmp_path / "usr/bin/nc").symlink_to("../lib/nc*")
    loaded = rules(f"exec: {{program: {tmp_path}/bin/nc}}, action: deny")
    for name in "bin/nc", "usr/bin/nc", "usr/lib/nc*":
        assert loaded.rule("exec", tmp_path / name) == "r0"
    assert loaded.rule("exec", tmp_path / "usr/lib/ncdu") is None


def test_links_below_a_home_are_followed(rules, home, tmp_path):
    (home / ".keys").symlink_to(tmp_path / "vault")
    (home / ".history").symlink_to("/dev/null")
    (home / ".loop").symlink_to(".loop")
    loaded = rules("file: {path: [~/.keys/**, ~/.history, ~/.loop]}, action: deny")
    assert loaded.rule("read", tmp_path / "vault/a") == "r0"
    assert loaded.rule("write", "/dev/null") is None


def test_a_privilege_does_not_follow_a_link_that_others_can_change(rules, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    (shared / "link").symlink_to("/x/real")
    loaded = rules(
        f"exec: {{program: {shared}/link}}, action: allow",
        f"file: {{path: /a}}, by_program: {shared}/link, action: allow",
        f"file: {{path: /a}}, except_program: {shared}/link, action: deny",
        f"file: {{path: /b}}, by_program: {shared}/link, action: deny",
    )
    assert loaded.rule("exec", "/x/real") is None
    assert loaded.rule("read", "/a", program="/x/real") == "r2"
    assert loaded.rule("read", "/b", program="/x/real") == "r3"


def test_a_privilege_follows_a_link_of_the_system(rules):
    loaded = rules("exec: {program: /bin/sh}, action: allow")
    assert loaded.rule("exec", os.path.realpath("/bin/sh")) == "r0"


@pytest.mark.parametrize(
    ("pattern", "path", "matched"),
    [
        ("/srv/**", "/mnt/my keys/a", True),
        ("/srv/keys/*.pem", "/mnt/my keys/a.pem", True),
        ("/srv/keys/*.pem", "/mnt/my keys/a.txt", False),
        ("/mnt/my keys/a", "/srv/keys/a", True),
        ("**/keys/a", "/mnt/my keys/a", True),
        ("~/.ssh/*", "/mnt/key*", True),
        ("~/.ssh/*", "/mnt/key2", False),
        ("/covered/**", "/mnt/uncovered/a", False),
        ("/masked", "/dev/null", False),
    ],
)
def test_bind_mounts_give_restrictive_rules_more_names(rules, monkeypatch, pattern, path, matched):
    monkeypatch.setattr(Mounts, "read", lambda: Mounts(MOUNTINFO))
    assert bool(rules(f"file: {{path: '{pattern}'}}, action: deny").rule("read", path)) == matched
    assert rules(f"file: {{path: '{pattern}'}}, action: allow").rule("read", path) is None


def test_hard_links_of_refused_files_are_found(rules, home, tmp_path, monkeypatch):
    (home / "keys/deep").mkdir(parents=True)
    (home / "keys/other").mkdir()
    mountinfo = f"1 0 8:1 / / rw\n2 1 8:2 / {home}/keys/other rw\n"
    monkeypatch.setattr(Mounts, "read", lambda: Mounts(mountinfo.encode()))
    for name in "keys/deep/a.pem", "keys/b.txt", "keys/other/c.pem", "flagged", "floating":
        (home / name).touch()
        (tmp_path / name.replace("/", "-")).hardlink_to(home / name)
    (home / "keys/single.pem").touch()
    loaded = rules(
        "file: {path: [~/keys/**/*.pem, '**/floating']}, action: deny",
        "file: {path: ~/flagged}, action: flag",
    )
    key = home / "keys/deep/a.pem"
    assert loaded.policy.links == {(8 << 20 | 1, key.stat().st_ino): [bytes(key)]}


def test_too_many_hard_links_are_refused_with_the_rule(rules, home, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINKS", 1)
    (home / "a").touch()
    (home / "b").hardlink_to(home / "a")
    with pytest.raises(InputError, match=r"over the limit of 1 protected files.*in rule"):
        rules("file: {path: ~/*}, action: deny")
