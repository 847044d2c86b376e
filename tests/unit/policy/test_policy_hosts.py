"""Rules on host names, the lookups that they imply, and proxies."""

import pytest

from ebpf_agent.abi import Op, RuleFlag
from ebpf_agent.errors import InputError

CLOSED = "{connect: deny}"


@pytest.fixture
def proxied(policy):
    def make(profile, proxies="[Proxy.example.com:3128, 127.0.0.1:8080, '[::1]:8080']"):
        return policy(f"version: 1\nproxies: {proxies}\nprofiles: {{p: {{{profile}}}}}")

    return make


@pytest.mark.parametrize(
    ("glob", "name", "matches"),
    [
        ("Example.COM.", "eXample.com", True),
        ("example.com", "example.com.", True),
        ("example.com", "example.com.example.org", False),
        ("example.com", "www.example.com", False),
        ("*.example.org", "a.b.example.org", True),
        ("*.example.org", "example.org", False),
        ("*.example.org", "a.notexample.org", False),
        ("api-?.example.org", "api-1.example.org", True),
        ("*.BÜCHER.example", "a.xn--bcher-kva.example", True),
        ("xn--bcher-kva.example", "bücher.example", True),
        ("*", "localhost", True),
    ],
)
def test_globs(rules, glob, name, matches):
    loaded = rules(f"connect: {{host: '{glob}'}}, action: deny")
    assert loaded.check("connect", f"{name}:443").refused == matches


@pytest.mark.parametrize(
    ("peer", "fix"),
    [
        ("connect: {host: 'https://example.com/a'}", "only its host"),
        ("connect: {host: 'example.com:443'}", "port: 443"),
        ("connect: {host: 192.0.2.1}", "as address"),
        ("connect: {host: 192.0.2.0/24}", "as address"),
        ("connect: {host: '192.0.2.*'}", "as address"),
        ("connect: {host: '2001:db8::1'}", "as address"),
        ("connect: {host: .example.com}", r"\*.example.com"),
        ("connect: {host: a..example.com}", "not a host name"),
        ("connect: {host: ''}", "not a host name"),
        ("connect: {host: 'bü*.example'}", "list the names"),
        ("connect: {host: faß.example}", "xn-- form"),
        (f"connect: {{host: {'a' * 64}.example}}", "over the limit"),
        ("connect: {host: example.com, socket: /a}", "two rules"),
        ("listen: {host: example.com}", "no host"),
    ],
)
def test_faults_name_their_fix(rules, peer, fix):
    with pytest.raises(InputError, match=f"policy.yaml:5: .*{fix}"):
        rules(f"{peer}, action: deny")


def test_a_host_or_an_address_matches_but_not_a_port_alone(rules):
    loaded = rules(
        "connect: {host: a.example.com, port: 443}, action: flag",
        "connect: {host: b.example.com, address: 192.0.2.1, port: 443}, action: flag",
        "connect: {port: 25}, action: flag",
    )
    assert loaded.rule("connect", "a.example.com:443") == "r0"
    assert loaded.rule("connect", "b.example.com:443") == "r1"
    assert loaded.rule("connect", "192.0.2.1:443") == "r1"
    assert loaded.rule("connect", "192.0.2.1:443", host="a.example.com") == "r0"
    assert loaded.rule("connect", "192.0.2.1:443", host="c.example.com") == "r1"
    assert loaded.rule("connect", "c.example.com:25") == "r2"
    for target in "a.example.com:80", "c.example.com:443", "192.0.2.2:443":
        assert loaded.rule("connect", target) is None


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("{host: example.com, port: 1}, action: allow", "r0"),
        ("{host: example.com, port: 1}, action: review, decider: gate", "r0"),
        ("{host: example.com}, action: kill", "r0"),
        ("{port: 1}, action: flag", "r0"),
        ("{host: example.com, port: 1}, action: kill", "default.connect"),
        ("{host: example.org, port: 1}, action: allow", "default.connect"),
        ("{address: 192.0.2.1, port: 1}, action: allow", "default.connect"),
        ("{port: 1}, action: kill", "default.connect"),
    ],
)
def test_lookups(rules, body, rule):
    assert rules(f"connect: {body}", default=CLOSED).rule("lookup", "example.com") == rule


def test_a_default_that_goes_ahead_leaves_lookups_alone(rules):
    assert rules(default="{connect: flag}").rule("lookup", "example.com") is None


def test_only_a_rule_keeps_an_agent_from_a_proxy(proxied):
    loaded = proxied(f"default: {CLOSED}")
    for target in "proxy.example.com:3128", "127.0.0.1:8080", "[::1]:8080":
        assert not loaded.check("connect", target).refused
    assert not loaded.check("connect", "192.0.2.1:3128", host="proxy.example.com").refused
    assert not loaded.check("lookup", "proxy.example.com").refused
    assert loaded.check("connect", "proxy.example.com:8080").refused
    loaded = proxied("rules: {id: a, connect: {host: '*.example.com'}, action: deny}")
    assert loaded.rule("connect", "proxy.example.com:3128") == "a"


@pytest.mark.parametrize("proxy", ["http://example.com:1", "example.com", "*.example.com:1"])
def test_a_proxy_is_one_host_and_port(proxied, proxy):
    with pytest.raises(InputError, match=r"policy.yaml:2: .*HOST:PORT"):
        proxied("", f"'{proxy}'")


def test_proxies_are_part_of_the_digest(proxied):
    assert proxied("").policy.digest != proxied("", "[]").policy.digest


@pytest.mark.parametrize(
    ("profile", "alone", "with_proxies"),
    [
        ("extends: baseline", False, False),
        ("rules: {id: a, connect: {port: 25}, action: allow}", False, False),
        ("rules: {id: a, connect: {port: 25}, action: flag}", False, True),
        ("default: {connect: flag}", False, True),
        ("default: {connect: deny}", True, True),
        ("rules: {id: a, connect: {host: example.com}, action: allow}", True, True),
    ],
)
def test_who_is_watched_and_guarded(proxied, profile, alone, with_proxies):
    for loaded, watched in (proxied(profile, "[]"), alone), (proxied(profile), with_proxies):
        assert loaded.compiled.profiles["p"].watches_hosts == watched
        assert loaded.check("connect", "/var/run/nscd/socket").refused == watched
        assert loaded.check("write", "/etc/hosts").refused == watched
        assert not loaded.check("read", "/etc/resolv.conf").refused


def test_a_dropped_host_rule_is_not_watched_for(policy):
    profiles = policy("""
        version: 1
        profiles:
          a: {rules: {id: site, connect: {host: example.com}, action: deny}}
          b: {extends: a}
          c: {extends: a, without: site}
    """).compiled.profiles
    assert [profiles[name].watches_hosts for name in "abc"] == [1, 1, 0]


def test_only_resolver_sockets_go_unrecorded(rules):
    loaded = rules(default=CLOSED)
    pairs = zip(loaded.compiled.rules, loaded.compiled.entries, strict=True)
    unrecorded = [info.id for info, entry in pairs if entry.flags & RuleFlag.UNRECORDED]
    assert unrecorded == [loaded.rule("connect", "/run/systemd/resolve/io.systemd.Resolve")]
    assert loaded.rule("connect", "/run/dbus/system_bus_socket") == "no-resolver-bus"


def test_a_host_denial_closes_raw_sockets(rules):
    compiled = rules("connect: {host: example.com}, action: deny").compiled
    assert compiled.rules[compiled.profiles["p"].defaults[0][Op.RAW_SOCKET]].id.endswith("socket")


def test_a_thousand_hosts_fit(rules):
    globs = [f"{'*' if n % 2 else 'api'}.service-{n}.example.com" for n in range(1000)]
    loaded = rules(*(f"connect: {{host: '{glob}'}}, action: deny" for glob in globs))
    found = [loaded.rule("connect", f"api.service-{n}.example.com:1") for n in range(1000)]
    assert found == [f"r{n}" for n in range(1000)]
