"""The parts of the bcc sensor that need no kernel."""

import ctypes
import os
import re
import subprocess
from ipaddress import ip_address
from pathlib import Path

import pytest
import yaml

from ebpf_agent import abi
from ebpf_agent.abi import Action, Op
from ebpf_agent.errors import InputError
from ebpf_agent.kernel.bcc import fitness, names, state
from ebpf_agent.kernel.bcc.judge import Actor, Judge, Program
from ebpf_agent.kernel.bcc.traces import Endpoint, Operation, Trace, TraceKind, Trait
from ebpf_agent.policy.compiler import compile_policy
from ebpf_agent.policy.loader import load

RESOLVER = Endpoint(ip_address("192.0.2.53"), 53)
REVIEW = {"id": "r", "exec": {"program": "/x"}, "action": "review", "decider": "human"}


@pytest.fixture
def policy(tmp_path):
    def write(**sections):
        (tmp_path / "policy.yaml").write_text(yaml.safe_dump({"version": 1, **sections}))
        return load(tmp_path / "policy.yaml")

    return write


@pytest.fixture
def judge(policy):
    """The action and the rule of each violation."""

    def violations(profile, operation, *, trusted=True, own_server=False):
        loaded = policy(profiles={"p": profile})
        compiled = compile_policy(loaded, {name: n for n, name in enumerate(loaded.profiles)})
        slot = abi.Agent(binding_count=1)
        slot.bindings[0].profile = compiled.numbers["p"]
        facts = str, lambda _: None, RESOLVER.__eq__, lambda _: own_server
        actor = Actor(slot, slot, Program("/usr/bin/ssh", trusted), *facts)
        records = Judge(1, loaded, compiled).records(abi.Event(), actor, operation)
        events = map(abi.Event.from_buffer_copy, records)
        return [(e.action, compiled.rules[e.rule].id) for e in events if e.action]

    return violations


def test_the_mirrors_match_the_header():
    facts = {f"TRACE_{kind.name}": kind.value for kind in TraceKind}
    facts |= {f"TRAIT_{trait.name}": trait.value for trait in Trait}
    facts |= {
        f"__builtin_offsetof(struct trace, {n})": getattr(Trace, n).offset
        for n, _ in Trace._fields_
    }
    facts["sizeof(struct trace)"] = ctypes.sizeof(Trace)
    source = '#include "abi.h"\n#include "bcc.h"\n'
    source += "".join(f"_Static_assert({name} == {value});\n" for name, value in facts.items())
    command = ["gcc", "-fsyntax-only", f"-I{Path(__file__).parents[2] / 'bpf'}", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"agents": [{"id": "bot", "match": {"program": "/opt/bot"}}]}, "the selector 'bot'"),
        ({"ungoverned": {"action": "kill"}}, "discovers no agents"),
        ({"proxies": ["192.0.2.1:3128"]}, "proxies"),
        ({"profiles": {"p": {"require_sdk": {}}}}, "require_sdk"),
        (
            {"profiles": {"a": {"rules": [REVIEW]}, "b": {"extends": "a", "rules": [REVIEW]}}},
            "a and b",
        ),
    ],
)
def test_what_it_cannot_honour_is_refused(policy, sections, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        fitness.check_policy(policy(**sections))


def test_lookups_work_where_a_port_is_open_to_every_peer(judge):
    closed = {"default": {"connect": "deny"}}
    web = {**closed, "rules": [{"id": "web", "connect": {"port": 443}, "action": "allow"}]}
    killed = [(Action.KILL, "default.connect")]
    assert judge(web, Operation(Op.CONNECT, RESOLVER)) == []
    assert judge(web, Operation(Op.CONNECT, Endpoint(ip_address("192.0.2.1"), 53))) == killed
    assert judge(closed, Operation(Op.CONNECT, RESOLVER)) == killed
    assert judge(closed, Operation(Op.UNIX_CONNECT, "/run/nscd/socket")) == []


def test_baselines_exceptions(judge):
    baseline = {"extends": "baseline"}
    tmux = Operation(Op.UNIX_CONNECT, "/tmp/tmux-0/default")
    key = Operation(Op.READ, "/root/.ssh/id_ed25519")
    assert judge(baseline, tmux, own_server=True) == judge(baseline, key) == []
    assert judge(baseline, tmux) == [(Action.KILL, "no-terminal-multiplexers")]
    assert judge(baseline, key, trusted=False) == [(Action.KILL, "no-ssh-keys")]


def test_a_snapshot_is_read_back(tmp_path):
    snapshot = state.Snapshot(1, b"\0", [b"\xff"], [(7, "/w\udcff")], [state.Process(1, 2, 7)])
    state.FileNotes(tmp_path).write("snapshot", snapshot)
    assert list(state.FileNotes(tmp_path).read("snapshot", state.Snapshot)) == [snapshot]


def test_names_resolve_within_their_root(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "proc").mkdir()
    for name, target in {"link": "/real", "up": "../..", "loop": "loop", "proc/self": "1"}.items():
        (tmp_path / name).symlink_to(target)
    root = os.open(tmp_path, os.O_PATH)
    assert names.resolve(root, "/", "link", follows=False) == "/link"
    assert names.resolve(root, "/real", "../link/./x", follows=False) == "/real/x"
    assert names.resolve(root, "/real", "/up/link", follows=True) == "/real"
    assert names.resolve(root, "/", "loop", follows=True) is None
    assert names.resolve(root, "/", "/proc/self/fd/3", follows=True) is None
    os.close(root)
