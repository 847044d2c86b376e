"""The exceptions that `why` offers, pasted as it says and loaded."""

import re
import textwrap

import pytest

from ebpf_agent.explain.exceptions import NoExceptionError, check_possible, edits
from ebpf_agent.policy import walker
from ebpf_agent.policy.compiler import compile_policy
from ebpf_agent.policy.loader import load

POLICY = """\
version: 1
profiles:
  team:
    extends: baseline
    rules:
      - {id: keys, file: {path: [/srv/**, "${workspace}/.env"]}, action: deny}
      - {id: push, exec: {program: "**/git", args: push}, action: kill}
      - {id: nc, exec: {program: "**/nc"}, action: deny}
      - {id: notes, file: {path: /notes/**}, action: flag}
      - {id: data, file: {path: /data/**}, action: allow, mark: data}
      - {id: upload, connect: {port: 873}, when_marked: data, action: deny}
  own:
    extends: team
    without: [no-cron]
    rules:
      - {id: twice, file: {path: [/srv/twice*, /root/.aws/**]}, action: deny}
  closed:
    extends: team
    default: {connect: deny, listen: deny, socket: deny}
"""
NAMES = ['"}, action: kill}\n- x: #', "it's \\ \x1b[2J\t\x7f\x85\u2028\ufeff ", "é\U0001f600[a]{b}"]


def judge(loaded, profile, op, target, args=(), host=None):
    op = "lookup" if host == target else op
    invoked = args and f"/bin/{args[0]}"
    options = {"workspace": "/w", "host": host, "invoked": invoked, "marks": loaded.policy.marks}
    return walker.check(loaded.compiled, profile, op, target, args[1:], **options)


def offered(loaded, profile, op, target, args=(), host=None, program="/bin/x"):
    rule = judge(loaded, profile, op, target, args, host).rule
    event = {"id": 7, "op": op, "target": target, "args": args, "host": host, "program": program}
    event |= {"rule": rule.id, "profile": rule.profile, "policy": loaded.policy.digest}
    check_possible(event)
    return edits(event, [{"profile": profile, "workspace": "/w"}], loaded.policy, loaded.compiled)


def paste(text, found):
    """Does what each instruction says."""
    lines = text.splitlines(keepends=True)
    for edit in found:
        if above := re.search(r"above line (\d+)", edit.instruction):
            index, indent = int(above[1]) - 1, 6
        elif "under `profiles`" in edit.instruction:
            index, indent = 2, 2
        else:
            index, indent = lines.index(f"  {edit.profile}:\n") + 1, 4
        if "in place of any `without`" in edit.instruction:
            lines[lines.index("    without: [no-cron]\n")] = ""
        lines[index] = textwrap.indent(edit.yaml, " " * indent) + lines[index]
    return "".join(lines)


@pytest.mark.parametrize(
    ("profile", "operation", "neighbour"),
    [
        ("team", ("read", "/srv/key"), ("write", "/srv/key")),
        ("own", ("write", "/w/.env"), ("read", "/w/.env")),
        ("own", ("read", "/srv/twice"), ("read", "/srv/twice2")),
        ("own", ("write", "/notes/a"), ("write", "/notes/b")),
        ("own", ("read", "/root/.aws/credentials"), ("read", "/root/.aws/config")),
        ("team", ("write", "/root/.ssh/authorized_keys"), ("read", "/root/.ssh/id_rsa")),
        ("baseline", ("read", "/root/.ssh/id_rsa"), ("read", "/etc/shadow")),
        ("own", ("exec", "/x/git", ["git", "push", "a"]), ("exec", "/x/git", ["git", "push", "b"])),
        ("own", ("exec", "/x/nc.openbsd", ["nc"]), ("exec", "/y/nc", ["nc"])),
        ("closed", ("connect", "192.0.2.1:443"), ("connect", "192.0.2.1:80")),
        ("team", ("connect", "192.0.2.1:873"), ("connect", "192.0.2.2:873")),
        ("closed", ("listen", "[::1]:80"), ("listen", "[::]:80")),
        ("closed", ("connect", "/run/docker.sock"), ("connect", "/run/cri-dockerd.sock")),
        ("closed", ("connect", "@name"), ("connect", "@name2")),
        ("closed", ("connect", "192.0.2.1:1", (), "example.com"), ("connect", "192.0.2.1:1")),
        ("closed", ("connect", "example.com", (), "example.com"), ("connect", "example.org:1")),
        *(("team", ("read", f"/srv/{name}"), ("read", "/srv/key")) for name in NAMES),
    ],
)
def test_it_admits_the_operation_and_not_its_neighbour(policy, profile, operation, neighbour):
    found = offered(policy(POLICY), profile, *operation)
    assert all(line.isprintable() for edit in found for line in edit.yaml.split("\n"))
    after = policy(paste(POLICY, found))
    profile = next((edit.profile for edit in found if edit.kind == "profile"), profile)
    assert judge(after, profile, *operation).action.name == "ALLOW"
    assert judge(after, profile, *neighbour).action.name != "ALLOW"
    assert not judge(after, "own", "write", "/etc/crontab").refused


def test_an_excepted_program_that_the_kernel_did_not_trust_gets_one_too(policy):
    [edit] = offered(policy(POLICY), "team", "read", "/etc/shadow", program="/usr/bin/su")
    assert edit.yaml == 'without: ["no-password-hashes"]\n'


def test_a_program_that_was_invoked_by_a_relative_link_gets_one(policy):
    loaded = policy(POLICY.replace('"**/nc"', "/w/bin/nc"))
    event = {"id": 7, "op": "exec", "target": "/x/netcat", "args": ["./bin/nc"], "cwd": "/w"}
    event |= {"program": "", "rule": "nc", "profile": "team", "policy": loaded.policy.digest}
    layers = [{"profile": "team", "workspace": None}]
    [edit] = edits(event, layers, loaded.policy, loaded.compiled)
    assert 'exec: {program: "/x/netcat"}' in edit.yaml


def test_with_no_policy_file_it_is_a_whole_one(policy):
    builtin = policy("version: 1")
    builtin.policy = load(None)
    builtin.compiled = compile_policy(builtin.policy, {"baseline": 0})
    [edit] = offered(builtin, "baseline", "read", "/etc/shadow")
    assert not judge(policy(edit.yaml), edit.profile, "read", "/etc/shadow").refused


@pytest.mark.parametrize(
    ("target", "fields", "cause"),
    [
        ("/dev/mem", {}, "Self-protection"),
        ("/srv/key", {"rule": "quarantine"}, "ebpf-agent release"),
        ("/srv/key", {"target": "/tmp/link"}, "another name"),
        ("/srv/key", {"target": "/tmp/link", "policy": "old"}, "has changed"),
        *(
            (f"/srv/{name}", {}, "No pattern")
            for name in ["*", "?", "\udcff", "${a}", "[REDACTED]"]
        ),
    ],
)
def test_where_there_is_none(policy, target, fields, cause):
    loaded = policy(POLICY)
    event = {"id": 7, "op": "read", "target": target, "program": "", "policy": loaded.policy.digest}
    rule = judge(loaded, "own", "read", target).rule
    event |= {"rule": rule.id, "profile": rule.profile} | fields
    with pytest.raises(NoExceptionError, match=cause):
        check_possible(event)
        edits(event, [{"profile": "own", "workspace": None}], loaded.policy, loaded.compiled)
