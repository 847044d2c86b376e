"""Real system calls that wait for a person."""

import json
import os
import queue
import socket
import threading
from errno import EACCES
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from ebpf_agent import paths
from ebpf_agent.api.approvals_client import connect
from ebpf_agent.errors import NotFoundError
from tests.kernel.harness import ALICE, BOB, PATIENCE, Refused, attempt, make, read, spawn, until

TOKEN = "ghp_" + "a1B2" * 9


def ask_first(daemon, *targets, **human):
    rules = [
        {"id": f"r{n}", **target, "action": "ask", "decider": "people", "reason": "Ask first."}
        for n, target in enumerate(targets)
    ]
    daemon.profiles(test={"rules": rules}, deciders={"people": {"kind": "human", **human}})


def call(method, *args):
    with connect() as api:
        return getattr(api, method)(*args)


def waiting(held=1):
    """The one request for which so many operations wait."""
    [request] = until(lambda: [each for each in call("approvals") if each.held == held])
    return request


def answered(agent, method, *args):
    """The result of the agent's next step, which must wait, and the request that it waits for."""
    agent.start_step()
    request = waiting()
    call(method, request.id, *args)
    return agent.result(), request


def steps(daemon, request):
    return [event["state"] for event in daemon.events(op="approval", approval=request.id)]


def test_an_approval_lets_one_exec_happen(daemon, tmp):
    ask_first(daemon, {"exec": {"program": "**/touch"}})
    made = tmp / TOKEN

    def touch():
        return spawn("touch", made, cwd=tmp, env={"PATH": "/usr/bin:/bin"})  # one file, twice

    with daemon.agent(touch, touch, uid=ALICE) as agent:
        agent.start_step()
        first = waiting()
        assert (first.agent, first.user, first.cwd) == ("tester@alice", "alice", str(tmp))
        assert first.args == ["touch", f"{tmp}/[REDACTED]"] and not made.exists()
        call("approve", first.id)
        assert agent.result() == 0
        made.unlink()
        result, second = answered(agent, "reject", "Once is enough.")
        assert result == Refused(EACCES) and not made.exists()
    assert steps(daemon, first) == ["waiting", "approved"]
    assert steps(daemon, second) == ["waiting", "rejected"]
    outcomes = daemon.events(op="exec", approver="root")
    assert [(e["verdict"], e["approval"]) for e in outcomes] == [
        ("allow", first.id),
        *[("deny", second.id)] * 2,
    ]
    assert "Once is enough." in outcomes[1]["reason"] and TOKEN not in repr(daemon.events())


def test_one_approval_releases_one_of_two_equal_reads(daemon, tmp):
    file = make(tmp / "file")
    ask_first(daemon, {"file": {"path": file}})

    def read_twice():
        results = []
        threads = [threading.Thread(target=lambda: results.append(read(file))) for _ in range(2)]
        for act in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                act(thread)
        return sorted(results)

    with daemon.agent(read_twice) as agent:
        agent.start_step()
        call("approve", waiting(held=2).id)
        call("reject", waiting().id)
        assert agent.result() == [0, EACCES]


def test_a_grant_lasts_until_it_is_revoked_or_the_policy_changes(daemon):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        ask_first(daemon, {"connect": {"port": address[1]}})

        def dial():
            return attempt(lambda: socket.create_connection(address).close())

        with daemon.agent(*[dial] * 4) as agent:
            result, grant = answered(agent, "approve", 3600)
            assert result == agent.step() == 0
            call("revoke", grant.id)
            result, other = answered(agent, "approve", 3600)
            assert result == 0
            ask_first(daemon, {"connect": {"port": address[1]}}, timeout="9m")
            assert answered(agent, "reject")[0] == EACCES
    assert steps(daemon, grant) == ["waiting", "approved", "revoked"]
    assert steps(daemon, other) == ["waiting", "approved", "expired"]


def test_what_waits_through_a_new_policy_goes_to_its_approvers(daemon, tmp):
    file = make(tmp / "file")
    ask_first(daemon, {"file": {"path": file}})
    with daemon.agent(lambda: read(file)) as agent:
        agent.start_step()
        old = waiting()
        ask_first(daemon, {"file": {"path": file}}, approvers={"users": "bob"})
        with pytest.raises(NotFoundError):
            call("approve", old.id)
        call("approve", waiting().id)
        assert agent.result() == 0


def test_after_a_timeout_an_approval_serves_the_retry_and_nothing_else(daemon, tmp):
    file = make(tmp / "file")
    ask_first(daemon, {"file": {"path": file}}, timeout="300ms")

    def read_in(directory):
        return lambda: os.chdir(directory) or read(file)

    with daemon.agent(*map(read_in, (tmp, "/srv", tmp, tmp))) as agent:
        assert agent.step() == EACCES
        request = waiting(held=0)
        call("approve", request.id)
        assert daemon.run(read_in(tmp)) == EACCES  # another instance of the same ID
        assert [agent.step() for _ in range(3)] == [EACCES, 0, EACCES]
    assert request.id in daemon.events(op="read", verdict="deny")[0]["reason"]
    assert daemon.call("agents") == call("approvals") == []


def test_a_request_outlives_the_process_that_a_tool_gave_up_on(daemon, tmp):
    file = make(tmp / "file")
    ask_first(daemon, {"file": {"path": file}})
    children = []

    def start():
        children.append(os.fork() or os._exit(read(file)))
        return children[-1]

    def status():
        return os.waitstatus_to_exitcode(os.waitpid(children[-1], 0)[1])

    with daemon.agent(start, status, start, status) as agent:
        child = agent.step()
        request = waiting()
        os.kill(child, 9)
        assert agent.step() == -9 and waiting(held=0).id == request.id
        call("approve", request.id)
        agent.step()
        assert agent.step() == 0
    daemon.call("agents")
    with pytest.raises(NotFoundError):
        call("approve", request.id)


def test_who_may_approve(daemon, tmp, as_user):
    with Path("/etc/group").open("a") as groups:
        groups.write("approvers:x:4100:bob\n")
    file = make(tmp / "file")
    ask_first(daemon, {"file": {"path": file}}, approvers={"groups": "approvers"})
    with daemon.agent(lambda: read(file), uid=ALICE) as agent:
        agent.start_step()
        people = "__import__('ebpf_agent.api.approvals_client', fromlist='*').ApprovalsClient"
        approve = f"{people}(api.channel).approve({waiting().id!r}).approver"
        assert as_user(ALICE, approve) == ["ForbiddenError"]
        dial = lambda: attempt(socket.socket(socket.AF_UNIX).connect, str(paths.API_SOCKET))  # noqa: E731
        assert daemon.run(dial, uid=BOB) == daemon.run(dial) == EACCES  # as agents
        assert as_user(BOB, approve) == ["bob"]
        assert agent.result() == 0
    assert daemon.events(op="read", target=file, verdict="allow", approver="bob")


def test_the_webhook_is_told_and_need_not_reply(daemon, tmp):
    told, done = queue.Queue(), threading.Event()

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            told.put(json.loads(body))
            done.wait(PATIENCE)

    file = make(tmp / "file")
    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        url = f"http://127.0.0.1:{server.server_port}/hook"
        ask_first(daemon, {"file": {"path": file}}, notify=url)
        with daemon.agent(lambda: read(file)) as agent:
            threading.Thread(target=server.handle_request, daemon=True).start()
            agent.start_step()
            message = told.get(timeout=PATIENCE)
            call("approve", message["id"])
            assert agent.result() == 0
            done.set()
    assert message["target"] == str(file)
