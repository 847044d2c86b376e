import socket
from errno import EACCES
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_STREAM

import pytest

from tests.kernel.harness import attempt

pytestmark = pytest.mark.hooks


def family_of(address):
    return AF_UNIX if isinstance(address, str) else AF_INET6 if ":" in address[0] else AF_INET


def connect(address, kind=SOCK_STREAM):
    with socket.socket(family_of(address), kind) as client:
        return attempt(client.connect, address)


def listen(address):
    with socket.socket(family_of(address)) as server:
        server.bind(address)
        return attempt(server.listen)


def serve(address):
    server = socket.socket(family_of(address))
    server.bind(address)
    server.listen(64)
    server.setblocking(False)
    return server


def test_addresses_and_ports(daemon):
    daemon.rules(
        {"connect": {"address": "127.1.2.3", "port": [80, 443]}, "action": "allow"},
        {"connect": {"address": ["127.1.0.0/18", "::1"]}, "action": "deny"},
        {"connect": {"port": 25}, "action": "deny"},
    )
    cases = {
        ("127.1.2.3", 443): 0,
        ("127.1.2.3", 444): EACCES,
        ("127.1.63.255", 80): EACCES,
        ("127.1.64.0", 80): 0,
        ("127.1.64.0", 25): EACCES,
        ("::1", 80): EACCES,
    }
    assert daemon.run(lambda: {to: connect(to, SOCK_DGRAM) for to in cases}) == cases
    assert [target for _, target, _, _ in daemon.violations()] == [
        "127.1.2.3:444",
        "127.1.63.255:80",
        "127.1.64.0:25",
        "[::1]:80",
    ]


def test_a_denied_connection_never_reaches_the_server(daemon):
    with serve(("127.0.0.2", 0)) as shut, serve(("127.0.0.3", 0)) as reachable:
        daemon.rules(
            {"connect": {"address": "127.0.0.3"}, "action": "allow"}, default={"connect": "deny"}
        )
        targets = [shut.getsockname(), reachable.getsockname(), reachable.getsockname()]
        assert daemon.run(lambda: list(map(connect, targets))) == [EACCES, 0, 0]
        assert attempt(shut.accept) and not attempt(reachable.accept)
    assert [event["count"] for event in daemon.events(op="connect", verdict="allow")] == [1]


def test_unix_sockets_by_path_and_abstract_name(daemon, tmp):
    names = [f"{tmp}/shut.sock", f"{tmp}/open.sock", "\0shut-1", "\0open-1"]
    servers = list(map(serve, names))
    daemon.rules({"connect": {"socket": [tmp / "shut.*", "@shut-*"]}, "action": "deny"})
    (tmp / "alias").symlink_to(names[0])
    results = daemon.run(lambda: list(map(connect, [*names, f"{tmp}/alias"])))
    assert results == [EACCES, 0, EACCES, 0, EACCES]
    assert {target for _, target, _, _ in daemon.violations()} == {names[0], "@shut-1"}

    daemon.rules(default={"connect": "deny"})
    assert daemon.run(lambda: connect(names[0])) == 0
    daemon.rules(default={"socket": "deny"})
    pair = socket.socketpair(type=SOCK_DGRAM)
    assert daemon.run(lambda: (connect(names[1]), pair[0].send(b"x"))) == (EACCES, 1)
    for server in servers:
        server.close()


def test_listening(daemon, tmp):
    daemon.rules(
        {"listen": {"address": ["127.0.0.1", "::1"], "port": 8080}, "action": "allow"},
        {"listen": {"socket": tmp / "fine"}, "action": "allow"},
        default={"listen": "deny"},
    )
    cases = {
        ("127.0.0.1", 8080): 0,
        ("::1", 8080): 0,
        ("127.0.0.1", 8081): EACCES,
        ("0.0.0.0", 8080): EACCES,
        ("::", 8080): EACCES,
        f"{tmp}/fine": 0,
        f"{tmp}/other": EACCES,
    }
    assert daemon.run(lambda: {address: listen(address) for address in cases}) == cases

    def bind_datagram(port):
        return attempt(socket.socket(AF_INET, SOCK_DGRAM).bind, ("127.0.0.1", port))

    assert daemon.run(lambda: list(map(bind_datagram, [8080, 8081, 0]))) == [0, EACCES, 0]
    assert ("listen", "[::]:8080", "deny", "default.listen") in daemon.violations()


def test_replies_follow_listen_and_not_connect(daemon):
    daemon.rules(default={"connect": "deny"})
    server = socket.create_server(("127.0.0.1", 0))
    with (
        daemon.agent(lambda: server.accept()[0].send(b"hello")) as agent,
        server,
        socket.create_connection(server.getsockname()) as client,
    ):
        assert (agent.step(), client.recv(5)) == (5, b"hello")
