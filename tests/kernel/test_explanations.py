"""`why`, and what `run` says and writes, about real refusals."""

import re
import textwrap
from errno import EACCES

import pytest

from ebpf_agent.api.enrol_client import enrol, why
from ebpf_agent.errors import NotFoundError
from tests.kernel.harness import ALICE, BOB, cli, deny_file, forked, make, read


def test_an_agent_and_its_user_may_ask_about_it_and_no_other(daemon, tmp):
    first, second = make(tmp / "first"), make(tmp / "second")
    daemon.rules(deny_file(first, second))
    daemon.run(lambda: read(first), uid=ALICE)
    alices = why()["event"]
    assert (alices["agent"], alices["target"]) == ("tester@alice", str(first))
    assert forked(why, uid=ALICE)["event"] == alices

    def ask():
        return why(alices["id"])

    def ask_as_sub_agent():
        read(second)
        enrol("helper", "test")
        return why()

    for outsider in (
        lambda: forked(ask, uid=BOB),
        lambda: daemon.run(ask),
        lambda: daemon.run(ask, uid=ALICE),
        lambda: daemon.run(ask_as_sub_agent),
    ):
        with pytest.raises(NotFoundError):
            outsider()
    assert daemon.run(lambda: read(second) and why())["event"]["target"] == str(second)


def test_the_kernel_honours_a_pasted_exception(daemon, tmp):
    key, other = make(tmp / 'a "key"\n\x1b'), make(tmp / "other")
    daemon.rules(deny_file(tmp / "**"))
    with daemon.agent(lambda: read(key) and why(), lambda: (read(key), read(other))) as agent:
        [edit] = agent.step()["exception"]
        lines = daemon.policy_file.read_text().splitlines(keepends=True)
        index = int(re.search(r"above line (\d+)", edit["instruction"])[1]) - 1
        lines.insert(index, textwrap.indent(edit["yaml"], lines[index].partition("-")[0]))
        daemon.load("".join(lines))
        assert agent.step() == (0, EACCES)


def test_an_ordinary_users_job_prints_its_refusals_reports_and_fails(daemon, tmp):
    key, victim, page = make(tmp / "key"), make(tmp / "victim"), tmp / "page.html"
    daemon.rules(deny_file(key, reason="Keys are not for agents."))
    script = f"ln -s {victim} {page}; ebpf-agent run --id helper -- cat {key}; exit 0"
    options = ["--id", "build", "--profile", "test", "--report", page, "--fail-on", "deny"]
    done = cli("run", *options, "sh", "-c", script, user=ALICE)
    line = f"denied read {key} for build@alice/helper: r0: Keys are not for agents."
    assert (done.returncode, done.stderr.count(line)) == (123, 1), done.stderr
    assert victim.read_text() == "content" and page.lstat().st_uid == ALICE
    assert "Keys are not for agents." in page.read_text()
    assert why(agent="build@alice")["command"] == f"cat {key}"
