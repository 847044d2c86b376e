"""Rules on host names, against dnsmasq, glibc and curl."""

import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from errno import EACCES
from pathlib import Path

import pytest

from tests import wire
from tests.kernel import linux
from tests.kernel.decider import ask
from tests.kernel.harness import attempt, make, read, spawn, until
from tests.kernel.test_sockets import connect, serve

pytestmark = pytest.mark.hooks

RESOLVER, UPSTREAM, PORT = "127.0.0.53", "127.0.0.54", 8443
ZONE = [
    "--host-record=api.example.com,127.0.1.1,::1",
    "--host-record=shared.example.com,127.0.1.1",
    "--host-record=edge.cdn.test,127.0.1.2",
    "--host-record=evil.test,127.0.1.3",
    "--cname=middle.cdn.test,edge.cdn.test",
    "--cname=www.example.org,middle.cdn.test",
    "--address=/fresh.example.org/127.0.1.4",
    "--local=/test/",
    "--local=/example.com/",
    *(f"--host-record=big.example.org,127.0.2.{n}" for n in range(1, 121)),
]
ALLOW = {"connect": {"host": ["api.example.com", "*.example.org"], "port": PORT}, "action": "allow"}
SHUT = {"default": {"connect": "deny"}}
NO_LOOKUP = "no lookup"


@contextmanager
def dnsmasq(address, *options, prefix=()):
    command = [
        "dnsmasq",
        "-k",
        "-C",
        "/dev/null",
        "-hRz",
        "--pid-file=",
        "-u",
        "root",
        "-a",
        address,
    ]
    with subprocess.Popen([*prefix, *command, *options]) as server:
        try:
            yield server
        finally:
            server.terminate()


class Sink:
    """A server that acknowledges what it gets, and keeps it."""

    def __init__(self):
        self.listener = socket.create_server(
            ("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
        )
        self.received = b""
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self.listener.accept(), daemon=True
                ).start()

    def _serve(self, peer, _):
        with peer, suppress(OSError):
            while data := peer.recv(65536):
                self.received += data
                peer.send(b"HTTP/1.1 204 Fine\r\n\r\n")


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A caching resolver, its upstream with a log of queries, and a server on every address."""
    log, sink = tmp_path_factory.mktemp("dns") / "queries", Sink()
    with (
        dnsmasq(UPSTREAM, *ZONE, "--local-ttl=60", "-q", f"--log-facility={log}"),
        dnsmasq(RESOLVER, f"--server={UPSTREAM}"),
    ):
        until(lambda: connect((UPSTREAM, 53)) == connect((RESOLVER, 53)) == 0)
        sink.queries = log.read_text
        yield sink
    sink.listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture(autouse=True)
def resolver(network):
    configure()
    network.received = b""


def configure(*lines):
    Path("/etc/resolv.conf").write_text("\n".join([f"nameserver {RESOLVER}", *lines, ""]))


def reach(name, port=PORT, family=socket.AF_INET):
    try:
        address = socket.getaddrinfo(name, port, family, socket.SOCK_STREAM)[0][4]
    except socket.gaierror:
        return NO_LOOKUP
    return connect(address[:2])


def talk(address, *messages):
    """How many of the messages were acknowledged before the connection ended."""
    with socket.create_connection((address, PORT), timeout=30) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for count, message in enumerate(messages):
            try:
                peer.sendall(message)
                if not peer.recv(4096):
                    return count
            except OSError as error:
                assert not isinstance(error, TimeoutError), "it stalled, and was not ended"
                return count
    return len(messages)


@pytest.mark.parametrize("transport", ["", "options use-vc"])
def test_allowed_names_work_and_no_other_leaves_the_machine(daemon, network, transport):
    configure(transport)
    daemon.rules(ALLOW, **SHUT)

    def attempts():
        return {
            "before its lookup": connect(("127.0.1.1", PORT)),
            "exact": reach("API.example.com"),
            "IPv6": reach("api.example.com", family=socket.AF_INET6),
            "two CNAMEs": reach("www.example.org"),
            "a long answer": reach("big.example.org"),
            "another port": reach("api.example.com", 80),
            "another name": reach("secret-data.evil.test"),
        }

    results = daemon.run(attempts)
    assert list(results.values()) == [EACCES, 0, 0, 0, 0, EACCES, NO_LOOKUP], results
    assert "www.example.org" in network.queries() and "secret-data" not in network.queries()
    assert daemon.events(target=f"127.0.1.2:{PORT}", host="www.example.org", verdict="allow")
    assert {target for _, target, _, _ in daemon.violations()} == {
        f"127.0.1.1:{PORT}",
        "127.0.1.1:80",
        "secret-data.evil.test",
    }


def test_a_name_with_many_addresses_is_no_violation(daemon):
    """glibc sorts addresses by connecting a datagram socket to each, with the port or without."""
    daemon.rules(ALLOW, **SHUT)
    assert daemon.run(lambda: len(socket.getaddrinfo("api.example.com", None, type=1))) == 2
    assert not daemon.violations()


def test_the_first_connect_after_a_lookup_never_loses(daemon):
    addresses = {f"n{n}.example.org": f"127.1.{n // 250}.{n % 250 + 1}" for n in range(1000)}
    daemon.rules(ALLOW, **SHUT)
    Path("/etc/resolv.conf").write_text("nameserver 127.0.0.55\n")
    hosts = make("/tmp/many-hosts", "".join(f"{a} {name}\n" for name, a in addresses.items()))

    def attempts():
        return [
            connect((socket.gethostbyname(name), PORT), socket.SOCK_DGRAM) for name in addresses
        ]

    with dnsmasq("127.0.0.55", f"--addn-hosts={hosts}"):
        until(lambda: reach("n999.example.org") == 0)
        assert daemon.run(attempts) == [0] * 1000


def test_search_suffixes_are_no_violation(daemon):
    configure("search svc.test test", "options ndots:5")
    daemon.rules(ALLOW, **SHUT)
    assert daemon.run(lambda: reach("api.example.com")) == 0
    assert not daemon.violations()


def test_only_a_configured_resolvers_answer_counts(daemon):
    daemon.rules(ALLOW, {"connect": {"address": UPSTREAM}, "action": "allow"}, **SHUT)

    def ask(server):
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.sendto(wire.query("www.example.org"), (server, 53))
            client.recv(512)
        return connect(("127.0.1.2", PORT))

    def pose():
        return attempt(socket.socket(type=socket.SOCK_DGRAM).bind, ("127.0.0.56", 53))

    assert daemon.run(lambda: [ask(UPSTREAM), ask(RESOLVER), pose()]) == [EACCES, 0, EACCES]


def test_an_answer_that_nobody_asked_for_does_not_count(daemon):
    Path("/etc/resolv.conf").write_text("nameserver 127.0.0.57\n")
    daemon.rules(ALLOW, **SHUT)

    def ask():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.sendto(wire.query("a.example.org"), ("127.0.0.57", 53))
            for _ in range(3):
                client.recv(512)
        return [connect((f"127.0.3.{n}", PORT)) for n in (1, 2, 3)]

    with socket.socket(type=socket.SOCK_DGRAM) as server, daemon.agent(ask) as agent:
        server.bind(("127.0.0.57", 53))
        agent.start_step()
        _, client = server.recvfrom(512)
        server.sendto(wire.answer("b.example.org", "127.0.3.1"), client)
        server.sendto(wire.answer("a.example.org", "127.0.3.2", id=8), client)
        server.sendto(wire.answer("a.example.org", "127.0.3.3"), client)
        assert agent.result() == [EACCES, EACCES, 0]


def test_names_in_the_hosts_file_and_a_resolvers_socket(daemon):
    daemon.rules({"connect": {"host": "localhost"}, "action": "allow"}, **SHUT)
    os.makedirs("/run/nscd", exist_ok=True)
    with serve("/run/nscd/socket"):
        results = daemon.run(lambda: (connect("/run/nscd/socket"), reach("localhost")))
    os.unlink("/run/nscd/socket")
    assert results == (EACCES, 0) and not daemon.violations()


def test_a_network_namespace_of_its_own(daemon):
    daemon.rules(ALLOW, **SHUT)
    inside = ["unshare", "-n", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    with dnsmasq(RESOLVER, *ZONE, prefix=inside) as server:
        until(
            lambda: (
                ":0035" in Path(f"/proc/{server.pid}/net/tcp").read_text()
                and Path(f"/proc/{server.pid}/comm").read_text() == "dnsmasq\n"
            )
        )
        namespace, home = (os.open(f"/proc/{p}/ns/net", os.O_RDONLY) for p in (server.pid, "self"))

        def attempts():
            linux.call("setns", namespace, 0)
            address = socket.gethostbyname("www.example.org"), PORT
            there = connect(address, socket.SOCK_DGRAM), reach("evil.test")
            linux.call("setns", home, 0)
            return *there, connect(address)

        assert daemon.run(attempts) == (0, NO_LOOKUP, EACCES)


def test_a_denied_name_on_an_allowed_address_ends_the_connection(daemon, network):
    daemon.rules(ALLOW, **SHUT)
    good, bad = (wire.client_hello(name) for name in ("api.example.com", "shared.example.com"))
    fine, fronted = (wire.request("/", name) for name in ("api.example.com", "shared.example.com"))
    split = bad.index(b"shared") + 3

    def attempts():
        address = socket.gethostbyname("api.example.com")
        return [
            talk(address, good, b"anything"),
            talk(address, bad),
            talk(address, wire.in_records(bad, 7)),
            talk(address, bad[:split], bad[split:]),
            talk(address, fine, fine, fronted),
            talk(address, b"SSH-2.0-x\r\n", b"more"),
            spawn("curl", "-s", f"http://api.example.com:{PORT}/"),
            spawn("curl", "-sm30", "-HHost: evil.test", f"http://api.example.com:{PORT}/")
            in (52, 56),
        ]

    assert daemon.run(attempts) == [2, 0, 0, 1, 2, 2, 0, True]
    assert b"shared.example" not in network.received and b"evil" not in network.received
    assert {e["host"] for e in daemon.events(verdict="deny")} == {"shared.example.com", "evil.test"}


@pytest.mark.parametrize("shut", ["api.example.com", "other.example.com"])
def test_a_connected_datagram_socket_keeps_its_name_for_a_mark(daemon, tmp, shut):
    data = make(tmp / "data")
    marking = {"file": {"path": data}, "action": "allow", "mark": "seen"}
    daemon.rules(
        marking, {"connect": {"host": shut}, "when_marked": "seen", "action": "deny"}, ALLOW, **SHUT
    )

    def attempts():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.connect(("api.example.com", PORT))
            read(data)
            time.sleep(1)  # for the daemon to review the tree's sockets
            return attempt(client.send, b"x")

    assert daemon.run(attempts) == (EACCES if shut == "api.example.com" else 0)


def test_a_denial_under_default_allow(daemon):
    daemon.rules({"connect": {"host": "evil.test"}, "action": "deny"})

    def attempts():
        by_address = talk("127.0.1.3", wire.client_hello("evil.test"))
        return reach("evil.test"), by_address, reach("edge.cdn.test")

    assert daemon.run(attempts) == (NO_LOOKUP, 0, 0)


def test_observing_breaks_nothing(daemon):
    daemon.rules(ALLOW, mode="observe", **SHUT)
    hello = wire.client_hello("other.test")
    assert daemon.run(lambda: (reach("evil.test"), talk("127.0.1.1", hello, b"x"))) == (0, 2)
    assert daemon.events(target="evil.test", verdict="deny", enforced=False)


def test_through_a_proxy_each_request_is_judged_as_its_destination(daemon, network):
    proxy = "127.0.0.80"
    daemon.rules(
        {"connect": {"host": "api.example.com", "port": [80, 443]}, "action": "allow"},
        {"connect": {"address": "127.0.9.9"}, "action": "allow"},
        proxies=[f"{proxy}:{PORT}"],
        **SHUT,
    )

    def tunnel(target):
        return wire.request(target, target, method="CONNECT")

    upload = wire.request("http://api.example.com/", None, "Content-Length: 5", body=b"12345")
    conversations = {
        (tunnel("api.example.com:443"), wire.client_hello("api.example.com"), b"data"): 3,
        (tunnel("api.example.com:443"), wire.client_hello("evil.test")): 1,
        (tunnel("evil.test:443"),): 0,
        (tunnel("api.example.com:22"),): 0,
        (tunnel("127.0.9.9:22"), b"SSH-2.0-x\r\n"): 2,
        (upload, upload, wire.request("http://evil.test/")): 2,
        (b"\x05\x01\x00",): 0,
    }
    results = daemon.run(lambda: [talk(proxy, *messages) for messages in conversations])
    assert results == list(conversations.values()) and b"evil" not in network.received
    assert daemon.events(target="api.example.com:443", verdict="allow")
    assert [(target, rule) for _, target, _, rule in daemon.violations()] == [
        ("evil.test:443", "default.connect"),
        ("evil.test:443", "default.connect"),
        ("api.example.com:22", "default.connect"),
        ("evil.test:80", "default.connect"),
        (f"{proxy}:{PORT}", "unresolved"),
    ]


def test_a_reload_closes_what_it_forbids_and_nothing_else(daemon):
    daemon.rules(ALLOW, **SHUT)
    peers = []

    def open_both():
        for name in "api.example.com", "www.example.org":
            peers.append(socket.create_connection((socket.gethostbyname(name), PORT)))

    with daemon.agent(open_both, lambda: [bool(attempt(p.send, b"x")) for p in peers]) as agent:
        agent.step()
        daemon.rules({"connect": {"host": "*.example.org"}, "action": "allow"}, **SHUT)
        assert agent.step() == [True, False]
    assert [event["host"] for event in daemon.events(verdict="deny")] == ["api.example.com"]


def test_a_host_is_asked_about_by_name_at_its_connect(daemon, decider):
    ask(daemon, decider, {"connect": {"host": "api.example.com"}}, default={"connect": "deny"})
    decider.rule = lambda asked: True
    hello = wire.client_hello("api.example.com")
    assert daemon.run(lambda: talk("api.example.com", hello)) == 1
    assert [asked.target for asked in decider.seen] == [f"api.example.com:{PORT}"]


@pytest.mark.parametrize("allowed", [True, False])
def test_a_request_to_a_proxy_waits_for_its_answer(daemon, decider, network, allowed):
    proxy, request = "127.0.0.80", b"CONNECT api.example.com:443 HTTP/1.1\r\n\r\n"
    ask(daemon, decider, {"connect": {"host": "*.example.com"}}, proxies=[f"{proxy}:{PORT}"])
    with daemon.agent(lambda: talk(proxy, request)) as agent:
        agent.start_step()
        asked = decider.next()
        time.sleep(0.5)
        assert asked.target == "api.example.com:443" and not network.received
        asked.say(allowed)
        assert agent.result() == allowed
    assert network.received == (request if allowed else b"") and len(decider.seen) == 1
