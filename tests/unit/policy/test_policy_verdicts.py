import ipaddress
import random
from pathlib import Path

import pytest

from ebpf_agent.abi import Action
from ebpf_agent.policy.loader import Protected

LAYERED = """
    version: 1
    profiles:
      base:
        record: read
        rules:
          - {id: keys, file: {path: /keys/**}, action: deny}
          - {id: logs, file: {path: /logs/**}, action: flag}
      p:
        extends: base
        rules:
          - {id: mine, file: {path: [/keys/**, /logs/a]}, action: allow}
          - {id: fatal, file: {path: /logs/**, access: write}, action: kill}
      loose: {extends: p, without: keys}
      both: {extends: [loose, base]}
      watch: {extends: base, mode: observe}
      off: {extends: base, mode: disabled}
"""


def test_the_first_match_decides_a_layer_and_the_strictest_layer_wins(policy):
    loaded = policy(LAYERED)
    assert loaded.rule("read", "/keys/a") == "keys"
    assert loaded.rule("write", "/logs/a") == "logs"
    assert loaded.rule("write", "/logs/b") == "fatal"
    assert loaded.rule("read", "/logs/b") == "logs"
    assert loaded.rule("exec", "/keys/a") is None


def test_without_drops_a_rule_unless_another_parent_holds_it(policy):
    loaded = policy(LAYERED)
    assert loaded.rule("read", "/keys/a", profile="loose") == "mine"
    assert loaded.rule("read", "/keys/a", profile="both") == "keys"


def test_modes(policy):
    loaded = policy(LAYERED)
    observed = loaded.check("read", "/keys/a", profile="watch")
    assert (observed.action, observed.enforced, observed.refused) == (Action.DENY, False, False)
    assert loaded.rule("read", "/keys/a", profile="off") is None


def test_defaults(rules):
    loaded = rules(
        "connect: {port: 443}, action: allow", default="{connect: deny, listen: flag, file: kill}"
    )
    assert loaded.rule("connect", "192.0.2.1:443") == "r0"
    assert loaded.rule("connect", "192.0.2.1:80") == "default.connect"
    assert loaded.rule("connect", "/x.sock") is None
    assert loaded.rule("listen", "/x.sock") == loaded.rule("listen", "[::]:1") == "default.listen"
    assert loaded.rule("read", "/a") == loaded.rule("write", "/a") == "default.file"


def test_callers(rules):
    loaded = rules(
        "file: {path: /a}, except_program: /x/ssh*, action: deny",
        "file: {path: /b}, by_program: '**/curl', action: deny",
    )
    assert loaded.rule("read", "/a") == loaded.rule("read", "/a", program="/x/curl") == "r0"
    assert loaded.rule("read", "/a", program="/x/ssh-add") is None
    assert loaded.rule("read", "/b", program="/x/curl") == "r1"
    assert loaded.rule("read", "/b", program="/x/ssh") is None


def test_only_a_restrictive_rule_sees_the_invoked_path(rules):
    loaded = rules(
        "exec: {program: /x/nc}, action: kill",
        "exec: {program: /x/ls}, action: allow",
        default="{exec: deny}",
    )
    assert loaded.rule("exec", "/y/real", invoked="/x/nc") == "r0"
    assert loaded.rule("exec", "/y/real", invoked="/x/ls") == "default.exec"


@pytest.mark.parametrize(
    ("op", "peer", "target", "matched"),
    [
        ("connect", "address: 192.0.2.0/24", "[::ffff:192.0.2.9]:1", True),
        ("connect", "address: '::ffff:192.0.2.0/120'", "192.0.2.9:1", True),
        ("connect", "address: '::/0'", "192.0.2.9:1", False),
        ("connect", "address: 127.0.0.0/8", "0.0.0.0:1", True),
        ("connect", "address: '::1'", "[::]:1", True),
        ("connect", "address: 192.0.2.1, port: [80, 443]", "192.0.2.1:443", True),
        ("connect", "address: 192.0.2.1, port: [80, 443]", "192.0.2.1:444", False),
        ("connect", "socket: '@bus*'", "@bus/1", True),
        ("connect", "socket: '@bus'", "@bus1", False),
        ("connect", "socket: /x/*.sock", "/x/a.sock", True),
        ("listen", "socket: /x/*.sock", "/x/a.sock", True),
        ("listen", "address: 192.0.2.1", "0.0.0.0:1", True),
        ("listen", "address: 192.0.2.1", "[::]:1", True),
        ("listen", "address: '2001:db8::1'", "0.0.0.0:1", False),
        ("listen", "address: 0.0.0.0", "127.0.0.1:1", False),
    ],
)
def test_peers(rules, op, peer, target, matched):
    assert rules(f"{op}: {{{peer}}}, action: deny").check(op, target).refused == matched


@pytest.mark.parametrize("action", ["allow", "flag"])
def test_admitting_a_loopback_listener_does_not_admit_a_public_one(rules, action):
    loaded = rules(f"listen: {{address: 127.0.0.1}}, action: {action}", default="{listen: deny}")
    assert loaded.rule("listen", "127.0.0.1:80") == "r0"
    assert loaded.rule("listen", "0.0.0.0:80") == "default.listen"


def test_networks_agree_with_ipaddress(rules):
    rng = random.Random(0)

    def address():
        return ipaddress.ip_address(0x0A000000 | rng.getrandbits(14))

    networks = [ipaddress.ip_network((address(), rng.randint(20, 32)), False) for _ in range(60)]
    loaded = rules(*(f"connect: {{address: {network}}}, action: deny" for network in networks))
    for peer in (address() for _ in range(1000)):
        hits = (f"r{n}" for n, network in enumerate(networks) if peer in network)
        assert loaded.rule("connect", f"{peer}:1") == next(hits, None)


def test_every_profile_protects_the_daemon(policy, tmp_path):
    protect = Protected(secret=(Path("/st*te"),), admin_socket=Path("/x/admin.sock"))
    loaded = policy("{version: 1, profiles: {p: }}", protect=protect)
    assert loaded.rule("read", "/st*te/events.db") == "no-daemon-state"
    assert loaded.rule("read", "/state/events.db") is None
    assert loaded.rule("connect", "/x/admin.sock") == "no-admin-api"
    assert loaded.rule("connect", "/x/inner/api") == "no-admin-api"
    assert loaded.rule("write", tmp_path / "policy.yaml") == "no-daemon-changes"
    assert loaded.rule("read", tmp_path / "policy.yaml") is None
    assert loaded.rule("read", "/proc/kcore") == "no-kernel-memory"
