import os
import shutil
import signal
from errno import EACCES

import pytest

from tests.kernel.harness import ALICE, Refused, deny_file, make, read, spawn

pytestmark = pytest.mark.hooks

DENIED = Refused(EACCES)


def deny_exec(program, **more):
    args = {"args": more.pop("args")} if "args" in more else {}
    return {"exec": {"program": program, **args}, "action": "deny", **more}


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, target)


def test_a_denied_program_never_starts(daemon, tmp):
    daemon.rules(deny_exec("/bin/touch"))
    assert daemon.run(lambda: [spawn("/usr/bin/touch", tmp / "x"), spawn("true")]) == [DENIED, 0]
    assert not (tmp / "x").exists()
    [event] = daemon.events(verdict="deny")
    assert (event["target"], event["args"]) == ("/usr/bin/touch", ["/usr/bin/touch", f"{tmp}/x"])


def test_every_exec_is_recorded_with_arguments_and_no_secret(daemon, tmp):
    daemon.rules()
    secret = "ghp_" + "a1B2" * 9
    argv = ["/usr/bin/true", "", "two words", "--password", "hunter2", f"x {secret}; ls"]
    daemon.run(lambda: [spawn(*argv, cwd=tmp, env={"KEY": "env-value"}) for _ in range(2)])
    first, second = daemon.events(op="exec")
    assert first["args"] == second["args"] and first["cwd"] == str(tmp)
    assert first["args"][:4] == argv[:4] and first["args"][5].endswith("; ls")
    stored = b"".join(path.read_bytes() for path in daemon.state_dir.rglob("*") if path.is_file())
    assert b"two words" in stored
    assert not any(text.encode() in stored for text in (secret, "hunter2", "env-value"))


def test_arguments_match_in_order_however_far_in(daemon):
    daemon.rules(deny_exec("**/true", args=["push", "--force*"]))
    padding = ["x" * 100_000, *map(str, range(3000))]
    cases = {
        ("push", "--force"): DENIED,
        ("-v", "push", "origin", "--force-with-lease=a/b"): DENIED,
        (*padding, "push", *padding, "--force" + "y" * 9000): DENIED,
        ("--force", "push"): 0,
        ("push --force",): 0,
        ("pushed", "--force"): 0,
    }
    assert daemon.run(lambda: [spawn("/bin/true", *args) for args in cases]) == [*cases.values()]
    assert daemon.run(lambda: spawn("push", "--force", executable="/bin/true")) == 0
    assert [e.get("truncated", False) for e in daemon.events(verdict="deny")] == [
        False,
        False,
        True,
    ]


def test_a_script_and_its_interpreter_are_both_judged(daemon, tmp):
    tool = make(tmp / "tool", "#!/bin/sh -e\nexit 3\n", 0o755)
    perl = make(tmp / "other", f"#!{copy('/bin/true', tmp / 'interpreter')}\n", 0o755)
    daemon.rules(deny_exec(tool, args="install"), deny_exec(tmp / "interpreter"))
    results = daemon.run(lambda: [spawn(tool, "install"), spawn(tool, "list"), spawn(perl)])
    assert results == [DENIED, 3, DENIED]
    assert [(e["target"], e["args"]) for e in daemon.events(op="exec", verdict="allow")] == [
        (str(tool), [str(tool), "list"]),
        (os.path.realpath("/bin/sh"), ["/bin/sh", "-e", str(tool), "list"]),
    ]


def test_only_restrictive_rules_see_the_invoked_path(daemon, tmp):
    real = copy("/bin/true", tmp / "real/program")
    daemon.rules(
        deny_exec("**/nc"),
        {"exec": {"program": "**/pip"}, "action": "flag"},
        {"exec": {"program": [tmp / "real/*", "**/git"]}, "action": "allow"},
        default={"exec": "deny"},
    )
    for name, target in ("nc", real), ("git", "/bin/false"), ("pip", "/bin/false"):
        (tmp / name).symlink_to(target)

    def attempts():
        os.chdir(tmp / "real")
        return [spawn(path) for path in ("./program", "../nc", "../git", "../pip")]

    assert daemon.run(attempts) == [0, DENIED, DENIED, DENIED]


def test_executing_is_no_read(daemon, tmp):
    program = copy("/bin/true", tmp / "program")
    daemon.rules(deny_file(program))
    assert daemon.run(lambda: (spawn(program), read(program))) == (0, EACCES)


def test_by_program_and_except_program(daemon, tmp):
    one, two = make(tmp / "one"), make(tmp / "two")
    daemon.rules(deny_file(one, except_program="/usr/bin/cat"), deny_file(two, by_program="**/cat"))
    for uid in 0, ALICE:
        results = daemon.run(
            lambda: [spawn(tool, file) for file in (one, two) for tool in ("cat", "head")], uid=uid
        )
        assert results == [0, 1, 1, 0]


def test_an_exec_is_judged_and_recorded_by_the_program_that_called_it(daemon):
    daemon.rules(
        deny_exec("/bin/true", except_program="/usr/bin/env"),
        deny_exec("/bin/false", by_program="/usr/bin/env", action="flag"),
    )
    commands = ["env", "true"], ["nice", "true"], ["env", "false"], ["nice", "false"]
    assert daemon.run(lambda: [spawn(*command) for command in commands]) == [0, 126, 1, 1]
    assert [(e["program"], e["verdict"]) for e in daemon.events(target="/usr/bin/false")] == [
        ("/usr/bin/env", "flag"),
        ("/usr/bin/nice", "allow"),
    ]


def test_an_exception_needs_a_program_that_the_agent_could_not_have_written(daemon, tmp):
    key = make(tmp / "key")
    owned = copy("/bin/cat", tmp / "owned/cat")
    os.chown(owned, ALICE, ALICE)
    daemon.rules(deny_file(key, except_program="**/cat"))
    assert daemon.run(lambda: [spawn("cat", key), spawn(owned, key)], uid=ALICE) == [0, 1]
    assert daemon.run(lambda: spawn(copy("/bin/cat", tmp / "fresh/cat"), key)) == 1


def test_kill_ends_the_process_and_the_operation_does_not_happen(daemon, tmp):
    daemon.rules(
        {"file": {"path": tmp / "file"}, "action": "kill"}, deny_exec("**/env", action="kill")
    )
    results = daemon.run(lambda: [spawn("touch", tmp / "file"), spawn("env"), spawn("true")])
    assert results == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert not (tmp / "file").exists()
    assert [violation[2:] for violation in daemon.violations()] == [("kill", "r0"), ("kill", "r1")]
