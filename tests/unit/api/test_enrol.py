"""The enrolment socket."""

import json
import os

import pytest

from ebpf_agent import paths
from ebpf_agent.api import enrol_server
from ebpf_agent.api.backend import Enrolment
from ebpf_agent.api.dial import dial
from ebpf_agent.api.enrol_client import enrol
from ebpf_agent.errors import Error, ForbiddenError


def test_the_caller_itself_is_enrolled_even_inside_an_agent(daemon):
    daemon.agent_pids.add(os.getpid())
    agent = enrol("a", "baseline", "t", "/w/\udcff", 5)
    assert daemon.requests == [(os.getpid(), Enrolment("a", "baseline", "t", "/w/\udcff", 5))]
    assert (agent["id"], agent["workspace"]) == ("a", "/w/\udcff")


@pytest.mark.parametrize(
    ("failure", "kind", "text"),
    [(ForbiddenError("no"), ForbiddenError, "^no$"), (KeyError(), Error, "the daemon failed")],
)
def test_failures_reach_the_caller(daemon, failure, kind, text):
    daemon.failure = failure
    with pytest.raises(kind, match=text):
        enrol("a")


@pytest.mark.parametrize(
    "line",
    [
        b"\n",
        b"\xff\n",
        b"[]\n",
        b"{}\n",
        b'{"id": 1}\n',
        b'{"id": "a", "pid": 1}\n',
        b'{"id": "a", "\\ud800": 1}\n',
        b'{"id": "a", "timeout": 0}\n',
        b'{"id": "a", "timeout": NaN}\n',
        b'{"id": "a", "timeout": 1e999}\n',
        b'{"id": "a", "workspace": "/\\u0000"}\n',
        b'{"id": "a", "workspace": "/\\ud800"}\n',
        pytest.param(b"[" * 20_000 + b"\n", id="deep"),
        pytest.param(b" " * enrol_server.MAX_REQUEST, id="long"),
    ],
)
def test_bad_requests_are_refused(daemon, line):
    with dial(paths.ENROL_SOCKET, 60) as connection:
        connection.sendall(line)
        assert json.loads(connection.recv(4096))["code"] == "INVALID_ARGUMENT"
    assert not daemon.requests


def test_a_silent_client_is_sent_away(daemon, monkeypatch):
    monkeypatch.setattr(enrol_server, "PATIENCE", 0.05)
    with dial(paths.ENROL_SOCKET, 60) as connection:
        assert b"no request arrived" in connection.recv(4096)
