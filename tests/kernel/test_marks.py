"""Marks: what an agent has read changes what its whole tree may do."""

import os
import select
import signal
import socket
from contextlib import suppress
from errno import EACCES

import pytest

from ebpf_agent.api.enrol_client import enrol
from tests import wire
from tests.kernel.decider import ask
from tests.kernel.harness import Process, attempt, make, read, spawn, until
from tests.kernel.test_sockets import connect, serve

pytestmark = pytest.mark.hooks

SHUT, OPEN = ("127.0.0.2", 9), ("127.0.0.3", 9)


def marking(tmp):
    return {
        "file": {"path": tmp / "data/**/*.csv", "access": "read"},
        "action": "allow",
        "mark": "pii",
    }


def after_mark(**target):
    return {**target, "when_marked": "pii", "action": "deny"}


def reaches(address=SHUT):
    return connect(address, socket.SOCK_DGRAM)


def test_the_very_next_connect_of_any_process_in_the_tree_has_the_mark(daemon, tmp):
    data, other = make(tmp / "data/a.csv"), make(tmp / "data/a.txt")
    daemon.rules(marking(tmp), after_mark(connect={"address": SHUT[0]}))

    def in_sub_agent():
        with Process(lambda: enrol("sub", "test"), lambda: read(data)) as child:
            child.step()
            return child.step(), reaches(), reaches(OPEN)

    steps = lambda: (read(other), reaches()), in_sub_agent, reaches
    with daemon.agent(*steps) as agent:
        assert agent.step() == (0, 0)
        assert agent.step() == (0, EACCES, 0)
        assert daemon.run(reaches) == 0
        assert [each.marks for each in daemon.call("agents") if not each.parent] == [["pii"]]
        # Another mark sorts first, and must not take this one's place.
        first = {**marking(tmp), "file": {"path": other}, "mark": "a"}
        daemon.rules(first, marking(tmp), after_mark(connect={"address": SHUT[0]}))
        assert agent.step() == EACCES
    [event] = daemon.events(op="mark")
    assert (event["mark"], event["target"], event["agent"]) == ("pii", str(data), "tester/sub")


@pytest.mark.parametrize("earlier", range(4))
def test_a_mark_does_not_undo_a_quarantine(daemon, tmp, earlier):
    """Both outdate what the sensor remembers, and must not cancel out."""
    data = make(tmp / "data/a.csv")
    daemon.rules(marking(tmp))
    with daemon.agent(lambda: (reaches(), reaches(), read(data)), reaches) as agent:
        for _ in range(earlier):
            daemon.call("quarantine", "tester")
            daemon.call("release", "tester")
        assert agent.step() == (0, 0, 0)
        daemon.call("quarantine", "tester")
        try:
            assert agent.step() == EACCES
        finally:
            daemon.call("release", "tester")


def test_marks_need_no_daemon(daemon, tmp):
    data = make(tmp / "data/a.csv")
    daemon.rules(
        marking(tmp),
        after_mark(exec={"program": "**/true"}),
        after_mark(file={"path": tmp / "out"}),
    )
    out = make(tmp / "out")
    with daemon.agent(lambda: (read(out), read(data), read(out), spawn("true").errno)) as agent:
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            assert agent.step() == (0, 0, EACCES, EACCES)
        finally:
            daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_sockets_that_are_already_open_send_nothing_more(daemon, tmp, kind):
    data = make(tmp / "data/a.csv", "secret")
    if kind == "udp":
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((SHUT[0], 0))
    else:
        server = serve(str(tmp / "socket") if kind == "unix" else (SHUT[0], 0))
    target = {"socket": tmp / "socket"} if kind == "unix" else {"address": SHUT[0]}
    daemon.rules(marking(tmp), after_mark(connect=target))
    clients = [socket.socket(server.family, server.type) for _ in range(2)]

    def open_both():
        for client in clients:
            client.connect(server.getsockname())
            client.send(b"before")

    def leak():
        with data.open("rb") as file:
            attempt(os.sendfile, clients[1].fileno(), file.fileno(), 0, 6)
            return attempt(os.write, clients[0].fileno(), file.read())

    with server, daemon.agent(open_both, leak) as agent:
        agent.step()
        peers = [server] * 2 if kind == "udp" else [server.accept()[0] for _ in clients]
        assert [peer.recv(6) for peer in peers] == [b"before"] * 2
        assert agent.step() == EACCES
        for peer in select.select(peers, [], [], 0.5)[0]:
            with suppress(ConnectionResetError):
                assert peer.recv(64) == b""
    assert {verdict for *_, verdict, _ in daemon.violations()} == {"deny"}


@pytest.mark.parametrize("address", [SHUT[0], OPEN[0]])
def test_a_datagram_socket_is_judged_by_its_latest_peer(daemon, tmp, address):
    data = make(tmp / "data/a.csv", "secret")
    daemon.rules(marking(tmp), after_mark(connect={"address": SHUT[0]}))
    servers = {each[0]: socket.socket(type=socket.SOCK_DGRAM) for each in (SHUT, OPEN)}
    for name, server in servers.items():
        server.bind((name, 0))

    def leak():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.connect(servers[OPEN[0]].getsockname())
            client.connect(servers[address].getsockname())
            with data.open("rb") as file:
                attempt(os.sendfile, client.fileno(), file.fileno(), 0, 6)

    with servers[SHUT[0]], servers[OPEN[0]]:
        daemon.run(leak)
        reached = select.select(servers.values(), [], [], 0.5)[0]
        assert reached == ([servers[address]] if address == OPEN[0] else [])


@pytest.mark.parametrize("shut", [True, False])
@pytest.mark.parametrize("address", [SHUT[0], "::1"])
@pytest.mark.parametrize("how", ["send", "sendto", "sendfile"])
def test_a_datagram_that_was_begun_before_the_mark(daemon, tmp, how, address, shut):
    data = make(tmp / "data/a.csv", "secret")
    daemon.rules(marking(tmp), after_mark(connect={"address": address if shut else OPEN[0]}))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET

    def leak():
        with socket.socket(family, socket.SOCK_DGRAM) as client:
            client.sendto(b"a ", socket.MSG_MORE, server.getsockname())
            with data.open("rb") as file:
                if how == "sendfile":
                    attempt(os.sendfile, client.fileno(), file.fileno(), 0, 6)
                else:
                    decoy = [("::2" if ":" in address else "127.0.0.4", 9)] * (how == "sendto")
                    attempt(getattr(client, how), file.read(), *decoy)

    with socket.socket(family, socket.SOCK_DGRAM) as server:
        server.bind((address, 0))
        daemon.run(leak)
        received = [each.recv(64) for each in select.select([server], [], [], 0.5)[0]]
    assert received == ([] if shut else [b"a secret"])


def test_a_socket_that_once_led_to_a_resolver(daemon, tmp):
    data = make(tmp / "data/a.csv")
    daemon.rules(marking(tmp), after_mark(connect={"address": SHUT[0]}))

    def leak():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.connect((OPEN[0], 53))
            client.connect(SHUT)
            read(data)
            return attempt(client.send, b"x")

    assert daemon.run(leak) == EACCES
    assert ("connect", f"{SHUT[0]}:9", "deny", "r1") in daemon.violations()


@pytest.mark.parametrize("shut", [True, False])
@pytest.mark.parametrize("how", ["send", "sendfile"])
@pytest.mark.parametrize("route", ["udp", "turned", "tcp"])
def test_a_socket_that_leads_to_a_resolver(daemon, tmp, route, how, shut):
    question = (wire.framed if route == "tcp" else bytes)(wire.query("secret.example.com"))
    data, saved = make(tmp / "data/a.csv"), tmp / "question"
    saved.write_bytes(question)
    daemon.rules(marking(tmp), after_mark(connect={"address": SHUT[0] if shut else "127.0.0.4"}))

    def leak():
        with socket.socket(type=server.type) as client, saved.open("rb") as file:
            if route == "turned":
                client.connect((OPEN[0], 53))
            client.connect(server.getsockname())
            read(data)
            if how == "send":
                attempt(client.send, question)
            else:
                attempt(os.sendfile, client.fileno(), file.fileno(), 0, len(question))

    if route == "tcp":
        server = socket.create_server((SHUT[0], 53))
    else:
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((SHUT[0], 53))
    with server:
        daemon.run(leak)
        received = b""
        with server.accept()[0] if route == "tcp" else server as peer, suppress(OSError):
            peer.settimeout(1)
            received = peer.recv(512)
    if shut:
        assert received == b""
    elif (route, how) != ("turned", "sendfile"):  # Linux 6.1 can't judge that, and drops it
        assert received == question


def test_a_query_that_was_begun_for_one_resolver_does_not_vouch_for_the_next(daemon, tmp):
    data, question = make(tmp / "data/a.csv"), wire.query("secret.example.com")
    daemon.rules(marking(tmp), after_mark(connect={"address": "::1"}))

    def leak():
        with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as client:
            client.sendto(question, socket.MSG_MORE, (f"::ffff:{OPEN[0]}", 53))
            client.connect(("::1", 53))
            return read(data), attempt(client.send, b""), attempt(client.send, question)

    assert daemon.run(leak) == (0, 0, EACCES)


def test_a_socket_that_is_older_than_the_agent_is_covered(daemon, tmp):
    data = make(tmp / "data/a.csv")
    daemon.rules(marking(tmp), after_mark(connect={"address": SHUT[0]}))
    with serve((SHUT[0], 0)) as server, socket.create_connection(server.getsockname()) as client:
        peer, _ = server.accept()
        with daemon.agent(lambda: (read(data), attempt(client.send, b"secret"))) as agent:
            assert agent.step()[1] != 0
            until(lambda: attempt(client.getpeername))
        assert attempt(peer.recv, 64) != 0


def test_an_open_socket_can_ask_after_a_mark(daemon, decider, tmp):
    data = make(tmp / "data/a.csv")
    ask(daemon, decider, marking(tmp), {"connect": {"address": SHUT[0]}, "when_marked": "pii"})
    decider.rule = lambda asked: True

    def talk():
        with socket.create_connection(server.getsockname()) as client:
            return [client.send(b"1"), read(data), client.send(b"2"), client.send(b"3")]

    with serve((SHUT[0], 0)) as server:
        assert daemon.run(talk) == [1, 0, 1, 1]
        assert server.accept()[0].recv(3, socket.MSG_WAITALL) == b"123"
    assert [asked.context["marks"] for asked in decider.seen] == [["pii"]]


def test_no_second_name_sheds_a_mark(daemon, tmp):
    data, linked = make(tmp / "data/in/a.csv"), make(tmp / "data/b.csv")
    os.link(linked, tmp / "link")
    daemon.rules(marking(tmp), after_mark(connect={"address": SHUT[0]}))

    def moves():
        return [
            attempt(os.rename, data, tmp / "data/in/a.txt"),
            attempt(os.link, data, tmp / "out"),
            attempt(os.rename, data.parent, tmp / "out"),
            attempt(os.rename, tmp / "data", tmp / "out"),
            attempt(os.rename, data.parent, tmp / "data/on"),
            reaches(),
            read(tmp / "link"),
            reaches(),
        ]

    assert daemon.run(moves) == [EACCES] * 4 + [0, 0, 0, EACCES]


def test_an_observing_layers_mark_binds_no_other_layer(daemon, tmp):
    data = make(tmp / "data/a.csv")
    shut = {"id": "shut", **after_mark(connect={"address": SHUT[0]})}
    rules = [{"id": "mark", **marking(tmp)}, {**shut, "id": "would-shut"}]
    daemon.profiles(test={"rules": [shut]}, watches={"mode": "observe", "rules": rules})
    assert daemon.run(lambda: (enrol("sub", "watches"), read(data), reaches())[1:]) == (0, 0)
    assert [(e["rule"], e["enforced"]) for e in daemon.events(verdict="deny")] == [
        ("would-shut", False)
    ]
