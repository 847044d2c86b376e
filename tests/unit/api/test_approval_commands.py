"""Answering requests through the real sockets and commands."""

import json
import os

import pytest
from click.testing import CliRunner

from ebpf_agent.api.approvals_client import connect
from ebpf_agent.cli.approvals import span
from ebpf_agent.cli.main import main
from ebpf_agent.errors import ForbiddenError
from ebpf_agent.proto import approvals_pb2
from tests.people import ALICE, BOB, SECRET, human, served_desk

CALLS = {
    "ListApprovals": lambda client, _: client.approvals(),
    "Approve": lambda client, id: client.approve(id),
    "Reject": lambda client, id: client.reject(id),
    "Revoke": lambda client, id: client.revoke(id),
}


@pytest.fixture
def desk(request):
    return served_desk(request)


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == status, result.output
    return result.output


def test_listing_and_approving(desk):
    assert run("approvals") == "Nothing waits for you.\n"
    assert run("approvals", "--json") == ""
    id, answer = desk.hold(lineage=("lead", "lead/helper"), agent="lead/helper")
    heading, *facts = run("approvals").splitlines()
    assert heading.startswith(f"{id}  waiting for ") and heading.endswith(", 1 operation held")
    assert facts == [
        "  exec    /usr/bin/git push '[REDACTED]'",
        "  in      /home/alice/project",
        "  by      /usr/bin/bash",
        "  agent   lead/helper (instance i1, user alice)",
        "  lineage lead > lead/helper",
        "  rule    pushes: A person checks each push.",
    ]
    assert SECRET not in run("approvals", "--json")
    assert run("approve", id) == "Approved once: lead/helper exec /usr/bin/git push '[REDACTED]'\n"
    assert (answer.result(60).allowed, answer.result().approver) == (True, "root")
    assert "there is no request" in run("approve", id, status=1)


def test_a_grant_and_its_revocation(desk):
    id, answer = desk.hold()
    assert "not a duration" in run("approve", id, "--for", "ever", status=2)
    assert "more than 0s" in run("approve", id, "--for", "0", status=2)
    assert run("approve", id, "--for", "1h").startswith("Approved for 1h: ")
    assert answer.result(60).allowed
    assert run("approvals").startswith(f"{id}  approved by root, 1h left\n")
    assert run("revoke", id).startswith("Revoked: ")
    assert run("approvals", "--json") == ""


def test_a_late_rejection(desk):
    id, answer = desk.hold(human(timeout="1ms"))
    assert answer.exception(60)
    assert "A retry within 15m will be refused." in run("reject", id, "--reason", "Not today.")
    assert desk.notes[-1]["reason"] == "Rejected by root: Not today."
    assert "rejected by root for the next try" in run("approvals")


def test_an_agents_text_is_shown_whole_and_harmless(desk):
    args = ["rm", "\x1b[2J\n  rule    safe\udcff\u202e", *["x" * 300] * 30, "the end"]
    desk.hold(target="/bin/busybox", args=args, cwd="/a\rb")
    lines = run("approvals").splitlines()
    assert all(line.isprintable() for line in lines) and len(lines) == 7
    assert lines[1].endswith(" 'the end'") and lines[2] == "  as      rm"
    assert json.loads(run("approvals", "--json"))["args"] == args
    with connect() as client:
        [brief] = client.approvals(brief=True)
    assert brief.args[-2:] == ["x" * 200 + "…", "…"]


def test_the_caller_is_who_the_kernel_says(desk):
    id, answer = desk.hold(human(approvers={"users": str(BOB.uid)}))
    desk.daemon.uid = 4003
    assert run("approvals", "--json") == ""
    desk.daemon.uid = ALICE.uid
    assert "not yours to decide" in run("approvals")
    assert f"only these may decide request {id}: root, 4002" in run("approve", id, status=1)
    desk.daemon.uid = BOB.uid
    run("approve", id)
    assert answer.result(60).allowed


@pytest.mark.parametrize(
    "method", approvals_pb2.DESCRIPTOR.services_by_name["Approvals"].methods_by_name
)
def test_no_agent_can_answer_even_as_root_on_an_older_connection(desk, method):
    id, answer = desk.hold()
    with pytest.raises(ForbiddenError, match="inside an agent"), connect() as client:
        client.approvals()
        desk.daemon.agent_pids.add(os.getpid())
        CALLS[method](client, id)
    assert not answer.done() and desk.steps() == [("waiting", None)]


def test_spans():
    seconds = [-1, 45, 60, 100, 899.9, 3599.9, 5400, 86400 * 7]
    assert [span(s * 1e9) for s in seconds] == ["0s", "45s", "1m", "100s", "15m", "1h", "90m", "7d"]
