"""Each kind of decider, answering for real system calls."""

import asyncio
import errno
import shutil
import socket
import threading
from contextlib import AsyncExitStack

import pytest

from tests.fake_deciders import COMMAND, REASON, SERVERS, serving, unused_address
from tests.kernel.harness import Refused, attempt, make, read, spawn, until

CEDAR = f"""
permit (principal, action, resource);
@reason("{REASON}") forbid (principal, action, resource)
when {{ context.target like "*/no" || context.target like "*:9" }};
forbid (principal, action, resource)
when {{ context.target like "*/nonsense" && context.session.ts * 9223372036854775807 < 0 }};
"""
KINDS = "cedar", *SERVERS, "command"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """How to reach a working decider of each kind. The servers run in a thread."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    yield {
        "cedar": {"policy": make(tmp_path_factory.mktemp("cedar") / "gate.cedar", CEDAR)},
        "command": {"command": COMMAND},
        **{
            kind: {"address": run(stack.enter_async_context(serving(kind))).address}
            for kind in SERVERS
        },
    }
    run(stack.aclose())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


@pytest.fixture
def working(settings):
    return {kind: {"kind": kind, "timeout": 60, **settings[kind]} for kind in KINDS}


def govern(daemon, tmp, deciders, *rules, **action):
    """Each decider is asked about the files in the directory of its name."""
    files = [
        {"id": name, "file": {"path": tmp / name / "*"}, "decider": name, **action}
        for name in deciders
    ]
    daemon.profiles(test={"rules": [*files, *rules]}, deciders=deciders)


def reasons(daemon, count, verdict):
    events = until(lambda: len(found := daemon.events(verdict=verdict)) >= count and found)
    assert all(event["decider"] for event in events)
    return {event["target"]: event["reason"] for event in events}


def test_only_a_yes_lets_a_held_call_go_on(daemon, working, tmp):
    deciders, expected = dict(working), {}
    for kind in KINDS:
        expected |= {f"{kind}/yes": None, f"{kind}/no": REASON, f"{kind}/nonsense": "no answer"}
    expected["cedar/nonsense"] = "overflow"
    for kind in KINDS[1:]:
        down = {"command": "/bin/false"} if kind == "command" else {"address": unused_address()}
        deciders[f"{kind}-hasty"] = working[kind] | {"timeout": "500ms"}
        deciders[f"{kind}-down"] = working[kind] | {"timeout": "1s", "retries": 0} | down
        expected[f"{kind}-hasty/slow"] = "timed out after 0.5s"
        expected[f"{kind}-down/yes"] = "no answer"
    files = [make(tmp / name) for name in expected]
    govern(daemon, tmp, deciders, action="ask")

    outcomes = daemon.run(lambda: list(map(read, files)))
    assert dict(zip(expected, outcomes, strict=True)) == {
        name: errno.EACCES if cause else 0 for name, cause in expected.items()
    }
    denied = {str(tmp / name): cause for name, cause in expected.items() if cause}
    logged = reasons(daemon, len(denied), "deny")
    assert logged.keys() == denied.keys()
    for target, cause in denied.items():
        assert cause in logged[target]


def test_programs_and_connections(daemon, working, tmp):
    for name in "yes", "no":
        shutil.copy("/bin/true", tmp / name)
    rules = [
        {"id": "run", "exec": {"program": tmp / "*"}, "action": "ask", "decider": "command"},
        {"id": "dial", "connect": {"port": [7, 9]}, "action": "ask", "decider": "cedar"},
    ]
    govern(daemon, tmp, working, *rules, action="ask")

    def dial(port):
        return attempt(socket.socket(type=socket.SOCK_DGRAM).sendto, b"", ("127.0.0.1", port))

    outcomes = daemon.run(lambda: [spawn(tmp / "yes"), spawn(tmp / "no"), dial(7), dial(9)])
    assert outcomes == [0, Refused(errno.EACCES), 0, errno.EACCES]


def test_each_kind_reviews(daemon, working, tmp):
    files = [make(tmp / kind / word) for kind in KINDS for word in ("yes", "no")]
    govern(daemon, tmp, working, action="review", on_deny="flag")
    with daemon.agent(lambda: list(map(read, files))) as agent:
        assert agent.step() == [0] * len(files)
        assert reasons(daemon, len(KINDS), "flag") == {str(no): REASON for no in files[1::2]}


def test_a_deciders_secret_is_protected_after_its_link_is_swapped(daemon, tmp):
    def rotate(version):
        token = make(tmp / version / "token")
        (tmp / "new").symlink_to(version)
        (tmp / "new").replace(tmp / "data")
        return token

    rotate("..2027_01")
    gate = {"kind": "agentguard", "address": "127.0.0.1:9", "token_file": tmp / "data/token"}
    daemon.profiles(test={}, deciders={"gate": gate})
    token = rotate("..2027_02")
    assert daemon.run(lambda: read(token)) == errno.EACCES
    token = rotate("elsewhere")
    until(lambda: daemon.run(lambda: read(token)) == errno.EACCES, 20)
    assert daemon.run(lambda: read(make(tmp / "other"))) == 0
    daemon.profiles()
