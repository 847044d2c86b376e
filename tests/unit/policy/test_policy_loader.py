import re

import pytest

from ebpf_agent.errors import InputError
from ebpf_agent.policy.loader import load

CLEAN = """\
version: 1
profiles:
  p:
    rules:
      - id: web
        connect: {address: ["::1"], port: [443]}
        action: kill-agent
      - id: no
        connect: {address: ["::1"], port: [80]}
        action: deny
deciders:
  gate: {kind: agentguard, address: "127.0.0.1:9443", timeout: 500ms}
"""


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        f"# Hello\n---\n{CLEAN}...\n",
        CLEAN.replace("[443]", "'443'").replace("version: 1", "version: '1'"),
        CLEAN.replace("[80]", "[080]"),
        CLEAN.replace("deny", "Deny").replace("kill-agent", "KILL_AGENT"),
        CLEAN.replace("500ms", "0.5"),
        CLEAN.replace('["::1"]', '&a ["0::1/128"]', 1).replace('["::1"]', "*a"),
        CLEAN.replace("connect: {", "connect: &c {", 1).replace(
            'address: ["::1"], port: [80]', "port: 80, <<: *c"
        ),
        CLEAN.replace("  p:\n", "  p:\n    mode: enforce\n    default: {exec: allow}\n"),
    ],
    ids=lambda _: "",
)
def test_equivalent_files_have_one_digest(policy, variant):
    assert policy(variant).policy.digest == policy(CLEAN).policy.digest


def test_what_is_loaded(policy, tmp_path):
    loaded = policy(CLEAN)
    assert loaded.policy.digest != policy(CLEAN.replace("443]", "444]")).policy.digest
    assert set(loaded.policy.profiles) == {"baseline", "baseline-observe", "baseline-sdk", "p"}
    assert (loaded.policy.deciders["gate"].timeout, loaded.policy.deciders["gate"].cache) == (
        0.5,
        0,
    )
    rule = loaded.check("connect", "[::1]:80").rule
    assert (rule.id, rule.file, rule.line) == ("no", str(tmp_path / "policy.yaml"), 8)
    assert set(load(None).profiles) == set(loaded.policy.profiles) - {"p"}


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        (CLEAN, "", 1, "'version' is missing"),
        (CLEAN, "- a", 1, "expected keys and values"),
        ("version: 1", "version: 2", 1, "write version: 1"),
        ("  p:", "  baseline:", 3, "built-in profile"),
        ("  p:", "  self-protection:", 3, "built-in profile"),
        ("  p:", "  a b:", 3, "not a name"),
        ("rules:", "rule:", 4, "unknown key 'rule'; did you mean 'rules'?"),
        ("action: deny", "acton: deny", 10, "did you mean 'action'? (in rule 'no')"),
        ("action: deny", "action: block", 10, "'block' is no action"),
        ("action: deny", "action: deny\n        action: allow", 11, "duplicate key 'action'"),
        ("        action: deny\n", "", 8, "'action' is missing"),
        ("action: deny", "action: review", 10, "needs a decider"),
        ("action: deny", "action: review\n        decider: gat", 11, "did you mean 'gate'?"),
        ("action: deny", "action: deny\n        on_deny: flag", 11, "only with the action review"),
        ("action: deny", "action: deny\n        file: {path: /a}", 8, "exactly one of"),
        ("action: deny", "action: allow\n        by_program:", 11, "has no value"),
        ("id: no", "id: web", 8, "line 5 has the same id"),
        ("[80]", "[]", 9, "empty list"),
        ("[80]", "[65536]", 9, "not a port"),
        ("[80]", "[[80]]", 9, "single value"),
        ("[80]", "[80], socket: /a", 9, "two rules"),
        ('"::1"', "10.0.0.1/8", 6, "write 10.0.0.0/8 or 10.0.0.1"),
        ('"::1"', "example.com", 6, "not an IP address"),
        ('"::1"', "*.pem", 6, "quote"),
        ('"::1"', "!include a", 6, "tag !include"),
        ("    rules", "\trules", 4, "not valid YAML"),
        ("    rules", "    extends: base\n    rules", 4, "did you mean 'baseline'?"),
        ("    rules", "    extends: p\n    rules", 4, "circle: p -> p"),
        ("    rules", "    without: web\n    rules", 4, "no extended profile has a rule 'web'"),
        ("    rules", "    without: no-admin-api\n    rules", 4, "always holds"),
        ("    rules", "    default: {exec: review}\n    rules", 4, "no default action"),
        ("500ms", "soon", 12, "not a duration"),
        ("500ms", "0s", 12, "greater than 0"),
        (":9443", "", 12, "HOST:PORT"),
        ("deciders:", "---\ndeciders:", 12, "one YAML document"),
        ("action: deny", "action: deny\n        mark: a", 11, "sets no mark"),
        ("port: [80]", "host: example.com:80", 9, "holds a port"),
    ],
)
def test_faults_are_named_with_their_line(policy, old, new, line, cause):
    with pytest.raises(InputError, match=f"policy.yaml:{line}: .*{re.escape(cause)}"):
        policy(CLEAN.replace(old, new, 1))


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a/b", "must start with"),
        ("*.pem", "must start with"),
        ("~alice/a", "must start with"),
        ("$HOME/a", "must start with"),
        ("/a/${user}", "only variable"),
        ("/a/", "write /a/**"),
        ("/a/../b", "'..'"),
        ("/proc/self/environ", "write /proc/*/"),
        ("/a\\0", "NUL"),
        ("/a" * 3000, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_patterns_that_could_never_match_are_refused(rules, pattern, cause):
    with pytest.raises(InputError, match=f":5: .*{re.escape(cause)}.*'r0'"):
        rules(f'file: {{path: "{pattern}"}}, action: deny')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 1_000_000, "nest"),
        ("- " * 1_000_000, "nested deeper"),
        ("#" * 5_000_000, "over the limit of 4 MiB"),
        ("- &0 a\n" + "".join(f"- &{n + 1} [*{n}, *{n}]\n" for n in range(99)), "aliases expanded"),
        ("&a [*a]", "no anchor"),
        (b"version: 1\n# caf\xe9\n", ":2: .*UTF-8"),
        (
            "version: 1\nprofiles:\n  p0:\n"
            + "".join(f"  p{n + 1}: {{extends: p{n}}}\n" for n in range(7)),
            "'p7' extends more than",
        ),
        ("version: 1\nprofiles:\n" + "".join(f"  p{n}:\n" for n in range(256)), "256 profiles"),
    ],
    ids=lambda _: "",
)
def test_limits(policy, text, cause):
    with pytest.raises(InputError, match=cause):
        policy(text)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: .*No such file"):
        load(tmp_path / "absent.yaml")
