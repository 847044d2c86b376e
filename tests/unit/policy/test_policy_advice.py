import itertools
import random
import re

import pytest

from ebpf_agent.policy import advice, globs
from ebpf_agent.policy.inclusion import atoms, includes
from tests.globs import matches, random_paths, random_pattern


def warned(loaded):
    found = (re.search(r"can never.*\(in rule '(.*)'\)", w) for w in advice.warnings(loaded.policy))
    return [match[1] for match in found if match]


@pytest.mark.parametrize(
    ("first", "second", "is_dead"),
    [
        ("file: {path: /srv/**}", "file: {path: [/srv, /srv/a/*.pem], access: read}", True),
        ("file: {path: /srv/**}", "file: {path: [/srv/a, /srv2]}", False),
        ("file: {path: /srv/*}", "file: {path: /srv/**}", False),
        ("file: {path: /srv/**, access: read}", "file: {path: /srv/a}", False),
        ("file: {path: '**/*.pem'}", "file: {path: '${workspace}/a/k*.pem'}", True),
        ("file: {path: '${workspace}/**'}", "file: {path: /srv/a}", False),
        ("file: {path: /srv/**}", "file: {path: '${workspace}/srv/a'}", False),
        ("file: {path: ~/**}", "file: {path: /home/alice/a}", True),
        ("file: {path: /a}, by_program: /x", "file: {path: /a}", False),
        ("file: {path: /a}, by_program: /x", "file: {path: /a}, by_program: /x", True),
        ("file: {path: /a}, by_program: /x", "file: {path: /a}, except_program: /x", False),
        ("exec: {program: '**/git'}", "exec: {program: /opt/git, args: push}", True),
        ("exec: {args: [a, c]}", "exec: {args: [a, b, c]}", True),
        ("exec: {args: [c, a]}", "exec: {args: [a, b, c]}", False),
        ("exec: {program: /a}", "file: {path: /a}", False),
        ("connect: {address: 10.0.0.0/8}", "connect: {address: 10.1.0.0/16, port: 22}", True),
        ("connect: {address: 10.0.0.0/8, port: 22}", "connect: {address: 10.1.0.0/16}", False),
        ("connect: {address: 0.0.0.0/0}", "connect: {address: '::1'}", False),
        ("connect: {address: 10.0.0.0/8}", "listen: {address: 10.0.0.1}", False),
        ("connect: {port: [22, 80]}", "connect: {host: example.com, port: 22}", True),
        ("connect: {host: '*.example.com'}", "connect: {host: a.example.com}", True),
        ("connect: {host: '*.example.com'}", "connect: {host: example.com}", False),
        ("connect: {host: '*'}", "connect: {port: 443}", False),
        ("connect: {socket: '@a*'}", "connect: {socket: '@ab'}", True),
    ],
)
def test_a_rule_behind_another(rules, first, second, is_dead):
    loaded = rules(f"{first}, action: flag", f"{second}, action: deny")
    assert warned(loaded) == (["r1"] if is_dead else [])


def test_several_rules_can_shadow_one(rules):
    halves = (f"file: {{path: /a/**, access: {op}}}, action: allow" for op in ("read", "write"))
    [warning] = advice.warnings(rules(*halves, "file: {path: /a/b}, action: deny").policy)
    assert "policy.yaml:7: warning: " in warning and "'r0' on line 5 and 1 more" in warning


@pytest.mark.parametrize(
    ("first", "second", "is_dead"),
    [("a", "", False), ("", "a", True), ("[a, b]", "a", True), ("a", "[a, b]", False)],
)
def test_a_rule_that_waits_for_a_mark(rules, first, second, is_dead):
    waiting = (f"when_marked: {marks}, " * bool(marks) for marks in (first, second))
    loaded = rules(
        *(f"{condition}connect: {{port: 22}}, action: deny" for condition in waiting),
        *(f"file: {{path: /{name}}}, action: allow, mark: {name}" for name in "ab"),
    )
    assert warned(loaded) == (["r1"] if is_dead else [])


def test_a_denial_behind_an_allow_still_matches_the_invoked_path(rules):
    loaded = rules("exec: {program: /a/*}, action: allow", "exec: {program: /a/b}, action: deny")
    assert loaded.rule("exec", "/elsewhere", invoked="/a/b") == "r1"
    assert warned(loaded) == []


def test_a_rule_that_another_profile_uncovers(policy):
    loaded = policy("""
        version: 1
        profiles:
          p:
            rules:
              - {id: all, file: {path: /a/**}, action: allow}
              - {id: some, file: {path: /a/b}, action: deny}
          q: {extends: p, without: all}
    """)
    assert warned(loaded) == []


@pytest.mark.parametrize(
    ("body", "without", "is_dead"),
    [
        ("file: {path: /etc/cron.d/mine, access: read}", "[]", False),
        ("file: {path: ~/.aasm/identity/a.key, access: read}", "[]", True),
        ("file: {path: ~/.aasm/identity/a.key, access: read}", "no-assembly-keys", False),
        ("file: {path: ~/.ssh/id, access: read}", "[]", False),  # ssh may
        ("connect: {socket: /run/docker.sock}", "[]", False),  # its own server is spared
        ("file: {path: /dev/mem}", "[]", True),
    ],
)
def test_an_allow_that_an_extended_profile_overrules(rules, body, without, is_dead):
    loaded = rules(f"{body}, action: allow", extends="baseline", without=without)
    assert warned(loaded) == (["r0"] if is_dead else [])


def test_an_allow_that_an_extended_default_overrules(policy):
    loaded = policy("""
        version: 1
        profiles:
          base: {rules: {id: usr, exec: {program: /usr/**}, action: allow}, default: {exec: deny}}
          p:
            extends: base
            rules:
              - {id: inside, exec: {program: /usr/bin/git}, action: allow}
              - {id: outside, exec: {program: /opt/tool}, action: allow}
              - {id: anywhere, exec: {program: "**/node"}, action: allow}
    """)
    assert warned(loaded) == ["outside"]


def test_no_path_disproves_an_inclusion():
    rng = random.Random(0)
    paths = ["/t", *random_paths(rng, "/t", 150), *random_paths(rng, "/t", 150)]
    patterns = {random_pattern(rng, rng.choice(["/t", "**"])) for _ in range(100)}
    matched = {pattern: {path for path in paths if matches(pattern, path)} for pattern in patterns}
    spelled = {
        pattern: atoms(globs.path_pattern(globs.parse(pattern).parts)) for pattern in patterns
    }
    pairs = [
        (a, b) for a, b in itertools.permutations(patterns, 2) if includes(spelled[a], spelled[b])
    ]
    assert len(pairs) > 300
    assert [(a, b) for a, b in pairs if not matched[a] >= matched[b]] == []
