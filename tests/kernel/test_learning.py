"""Policies that `learn` drafts from real work, and the examples, in force."""

import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from ebpf_agent.cli.main import main
from tests.kernel.harness import make
from tests.kernel.tasks import BUILD, FIX, python_agent, shell_task
from tests.kernel.test_baseline import home  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.slow, pytest.mark.soak, pytest.mark.usefixtures("home")]

EXAMPLES = Path(__file__).parents[2] / "examples"


def policy(*words):
    return CliRunner().invoke(main, ["policy", *map(str, words)], catch_exceptions=False)


def learn_and_enforce(daemon, agent):
    learned = policy("learn", "--agent", f"{agent}@alice")
    assert learned.exit_code == 0, learned.output
    assert len(learned.stdout.splitlines()) <= 60
    daemon.end_agents()
    daemon.load(learned.stdout)


def test_a_python_agent_repeats_its_task_and_is_stopped_when_it_strays(daemon):
    daemon.load((EXAMPLES / "watch.yaml").read_text())
    notes = make("/home/alice/notes.txt")
    with python_agent(daemon) as agent, socket.create_server(("127.0.0.1", 5432)):
        assert agent("coder", "watch", FIX) == [0] * len(FIX)
        learn_and_enforce(daemon, "coder")
        assert agent("again", "coder", FIX) == [0] * len(FIX)
        assert daemon.violations() == []

        dial = "python -Sc 'import _socket as s; s.socket().connect((\"127.0.0.1\", 5432))'"
        strays = [f"head {notes}", f"echo >> {notes}", "/usr/bin/id", dial]
        assert 0 not in agent("stray", "coder", strays)
    assert set(daemon.violations()) == {
        ("read", str(notes), "deny", "default.file"),
        ("write", str(notes), "deny", "default.file"),
        ("exec", "/usr/bin/id", "deny", "default.exec"),
        ("connect", "127.0.0.1:5432", "deny", "default.connect"),
    }

    # The replay agrees with the kernel, on what it allowed and on what it refused.
    for name in "coder", "again", "stray":
        same = policy("sim", daemon.policy_file, "--agent", f"{name}@alice", "--profile", "coder")
        assert (same.exit_code, "0 new denials, 0 other changes" in same.stdout) == (0, True)
    options = "--agent", "coder@alice", "--profile", "researcher", "--since", "1h"
    stricter = policy("sim", EXAMPLES / "researcher.yaml", *options, "--examples", "1000")
    assert (stricter.exit_code, "/total.py" in stricter.stdout) == (1, True)


def test_a_build_with_git_and_a_compiler(daemon):
    daemon.load((EXAMPLES / "watch.yaml").read_text())
    assert shell_task(daemon, "builder", "watch", BUILD) == (0, "hello\n1\n")
    learn_and_enforce(daemon, "builder")
    assert shell_task(daemon, "again", "builder", BUILD) == (0, "hello\n1\n")
    assert daemon.violations() == []


@pytest.mark.parametrize(
    ("example", "profile", "script", "output"),
    [
        ("coding-agent", "coding", BUILD, "hello\n1\n"),
        ("ci-job", "ci", BUILD, "hello\n1\n"),
        ("researcher", "researcher", "ls; t=$(mktemp); echo a > $t; cat $t; rm $t", "a\n"),
    ],
    ids=["coding-agent", "ci-job", "researcher"],
)
def test_an_example_lets_its_work_through(daemon, example, profile, script, output):
    daemon.load((EXAMPLES / f"{example}.yaml").read_text())
    assert (shell_task(daemon, "worker", profile, script), daemon.violations()) == ((0, output), [])
