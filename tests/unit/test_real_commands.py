"""What a person would call a command, and who started it."""

import shlex

import pytest

from ebpf_agent.explain.commands import real_command
from ebpf_agent.explain.processes import Tree

ASKED = "grep -r 'a b' \"$HOME\" | head"
CODEX = (
    "__CODEX_SNAPSHOT_OVERRIDE_SET_0=x\n" * 1000
    + "if . '/h/.codex/shell_snapshots/1.sh'; then :; fi\n\n"
    + f"exec '/bin/bash' -c {shlex.quote(ASKED)}"
)
CLAUDE = (
    f"source /h/.claude/shell-snapshots/s.sh && eval {shlex.quote(ASKED)} < /dev/null && pwd -P"
)
GEMINI = "shopt -u promptvars nullglob extglob nocaseglob dotglob; "


@pytest.mark.parametrize(
    ("program", "args"),
    [
        ("/bin/dash", ["sh", "-c", ASKED]),
        ("/bin/bash", ["bash", "-lc", CODEX]),
        ("/x/codex", ["bwrap", "--", "codex-linux-sandbox", "--", "/bin/bash", "-c", CODEX]),
        ("/x/codex", ["/proc/self/exe", "--codex-run-as-process-setup", "bash", "-c", CODEX]),
        ("/bin/zsh", ["zsh", "-c", CLAUDE]),
        ("/bin/zsh", ["zsh", "-c", "-l", CLAUDE]),
        ("/bin/bash", ["bash", "-c", GEMINI + ASKED]),
        ("/bin/bash", ["bash", "-c", f"{GEMINI}{{ {ASKED}; }}; __code=$?; exit $__code;"]),
    ],
)
def test_wrappers_come_off(program, args):
    assert real_command(program, args, args[0]) == ASKED


@pytest.mark.parametrize(
    ("program", "args", "command"),
    [
        ("/bin/bwrap", ["bwrap", "--bind", "a", "b", "--", "rm", "--", "f"], "rm -- f"),
        ("/tmp/other", ["sh", "-c", "true"], "sh -c true"),
        ("/bin/dash", ["sh", "-c", "rm $1", "sh", "f"], "sh -c 'rm $1' sh f"),
        ("/bin/dash", ["sh", "-c", "rm f\nexec 'sh' -c 'true'"], "rm f\nexec 'sh' -c 'true'"),
        ("/bin/bash", ["bash", "-c", CODEX[:-1]], CODEX[:-1]),
    ],
    ids=range(5),
)
def test_nothing_else_is_hidden(program, args, command):
    assert real_command(program, args, args[0]) == command


def test_the_tree():
    tree = Tree()

    def step(pid, ppid, *args, verdict="allow"):
        event = {"op": "exec" if args else "read", "pid": pid, "ppid": ppid, "instance": "i"}
        event |= {"target": args and args[0], "args": args, "verdict": verdict, "enforced": True}
        return [each.command for each in tree.add(event).ancestry()]

    step(1, 0, "agent")
    step(2, 1, "sh", "-c", "make all")
    assert step(2, 1, "make", "all") == ["make all", "agent"]
    assert step(3, 2, "nc", verdict="deny") == ["nc", "make all", "agent"]
    assert step(3, 2) == ["make all", "agent"]  # its exec failed
    step(4, 2, "cc")
    assert step(4, 99) == ["cc", "make all", "agent"]  # an orphan
    assert step(4, 1, "ls") == ["ls", "agent"]  # the pid again
    assert step(9, 8) == ["agent"]
    step(5, 1, "sh", "-c", "deploy now")
    assert step(6, 5, "/opt/deploy", "now") == ["deploy now", "agent"]
    assert step(6, 5, "/bin/sh", "-e", "/opt/deploy", "now") == ["deploy now", "agent"]
