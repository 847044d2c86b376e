"""What the kernel reads from the tables that no verdict of the walker shows."""

import random
import string
from itertools import product
from pathlib import Path

import pytest

from ebpf_agent import abi
from ebpf_agent.abi import Action, Automaton, Cell, Op
from ebpf_agent.errors import InputError
from tests import globs


def pending(loaded, directory, automaton=Automaton.ANCHORED):
    """Return the test's own rules in each list that is pending below a directory."""
    compiled, cells = loaded.compiled, loaded.compiled.cells
    state, _ = cells.walk(compiled.starts[automaton], f"{directory}/".encode())
    cell = cells.column(state, Cell.COLUMN_PENDING) or 0
    lists = {
        index: [
            compiled.rules[n].id for n in cells.items(index) if compiled.rules[n].profile == "p"
        ]
        for index in cells.items(cell >> Cell.VALUE_SHIFT)
    }
    return {index: ids for index, ids in lists.items() if ids}


def default(loaded, op, layer=0):
    number = loaded.compiled.profiles["p"].defaults[layer][op]
    return None if number == abi.NO_RULE else loaded.compiled.rules[number]


def test_write_fills_the_tables(rules):
    loaded = rules("file: {path: '${workspace}/a', access: read}, action: kill", mode="observe")
    loaded.compiled.write(tables := abi.Tables())
    [number] = [n for n, info in enumerate(loaded.compiled.rules) if info.id == "r0"]
    profile = tables.profiles[loaded.numbers["p"]]
    assert (tables.rules[number].ops, tables.rules[number].action) == (1 << Op.READ, Action.KILL)
    assert (profile.mode, profile.layers, profile.layer_of[number]) == (abi.Mode.OBSERVE, 2, 1)
    assert profile.defaults[abi.MAX_LAYERS - 1][abi.MAX_OPS - 1] == abi.NO_RULE
    assert tables.cells[tables.workspace_rules : tables.workspace_rules + 2] == [1, number]
    assert tables.cells[: len(loaded.compiled.cells.array)] == list(loaded.compiled.cells.array)
    assert tables.generation == tables.profiles[1].layers == 0


def test_pending_lists_stand_for_positions(rules):
    patterns = ["/a/*/key", "/b/**/*.pem", "/c/**", "**/.secret/token"]
    loaded = rules(*(f"file: {{path: '{pattern}'}}, action: deny" for pattern in patterns))
    assert list(pending(loaded, "/a").values()) == [["r0"]]
    assert pending(loaded, "/a") != pending(loaded, "/a/x") == pending(loaded, "/a/y") != {}
    assert pending(loaded, "/a/x/key") == pending(loaded, "/c") == pending(loaded, "/d") == {}
    assert pending(loaded, "/b") == pending(loaded, "/b/x/y") != {}
    anywhere = pending(loaded, "/x", Automaton.FLOATING)
    assert anywhere == pending(loaded, "/y/z", Automaton.FLOATING)
    assert anywhere.keys() < pending(loaded, "/x/.secret", Automaton.FLOATING).keys()


@pytest.mark.parametrize("seed", range(20))
def test_whatever_matches_beneath_a_directory_was_pending_there(rules, seed):
    rng = random.Random(seed)
    patterns = [globs.random_pattern(rng, rng.choice(["/r", "**"])) for _ in range(8)]
    loaded = rules(*(f"file: {{path: '{pattern}'}}, action: deny" for pattern in patterns))
    cells, infos, seen = loaded.compiled.cells, loaded.compiled.rules, 0
    for path in map(Path, globs.random_paths(rng, "/r", 100)):
        for directory, automaton in product(path.parents[:-1], list(Automaton)[:2]):
            state, _ = cells.walk(loaded.compiled.starts[automaton], f"{directory}/".encode())
            _, matched = cells.walk(state, f"{path.relative_to(directory)}/\0".encode())
            ids = {infos[number].id for number in matched if infos[number].profile == "p"}
            assert ids <= set().union(*pending(loaded, directory, automaton).values())
            seen += len(ids)
    assert seen


@pytest.mark.parametrize(
    ("body", "action"),
    [
        ("connect: {port: 1}, action: allow", None),
        ("connect: {socket: /a}, action: deny", None),
        ("connect: {port: 1}, action: flag", Action.FLAG),
        ("connect: {port: 1}, action: review, decider: gate", Action.DENY),
    ],
)
def test_raw_sockets_get_the_strictest_connect_verdict(rules, body, action):
    rule = default(rules(body), Op.RAW_SOCKET)
    assert (rule and rule.action) == action


def test_raw_sockets_follow_the_default_and_without(policy, rules):
    assert default(rules(default="{connect: deny}"), Op.RAW_SOCKET).id == "default.raw-socket"
    loaded = policy("""
        version: 1
        profiles:
          base: {rules: {id: mail, connect: {port: 25}, action: deny}}
          p: {extends: base, without: mail}
    """)
    assert default(loaded, Op.RAW_SOCKET, layer=1) is None


def test_the_last_layer_refuses_what_no_rule_can_match(rules):
    loaded = rules()
    ids = [default(loaded, op, layer=1).id for op in (Op.TRACE, Op.SIGNAL, Op.MOUNT, Op.KERNEL)]
    assert ids == ["no-tracing", "no-signals", "no-mounts", "no-kernel-changes"]


def test_only_the_baseline_spares_servers_of_the_agent(rules):
    compiled = rules("connect: {socket: /a}, action: deny").compiled
    pairs = zip(compiled.rules, compiled.entries, strict=True)
    assert {info.id for info, entry in pairs if entry.flags & abi.RuleFlag.SPARES_OWN} == {
        "no-container-runtimes",
        "no-service-managers",
        "no-terminal-multiplexers",
    }


def test_record_is_inherited_unless_set(policy):
    profiles = policy("""
        version: 1
        profiles: {a: {record: [read, listen]}, b: {extends: a}, c: {extends: a, record: []}}
    """).policy.profiles
    assert profiles["b"].record == {Op.READ, Op.LISTEN, Op.UNIX_LISTEN}
    assert profiles["c"].record == set()
    assert profiles["baseline"].record == {op for op in Op if op < Op.LOOKUP} - {Op.READ}


def test_a_thousand_ordinary_rules_fit(rules):
    rng = random.Random(0)
    forms = [
        ("file: {path: /srv/W/some/long/way/down/W}", "read", "/srv/W/some/long/way/down/W"),
        ("file: {path: ~/W/**}", "read", "/home/a/W/x"),
        ("file: {path: '**/W'}", "read", "/x/W"),
        ("file: {path: '**/*.W'}", "read", "/x/y.W"),
        ("file: {path: /srv/W/**/*.pem}", "write", "/srv/W/x/y.pem"),
        ("connect: {address: 10.0.0.0/9, port: N}", "connect", "10.1.2.3:N"),
        ("exec: {program: '**/W', args: [W, '*W*']}", "exec", "/x/W", "W", "-W-"),
    ]
    cases = []
    for n in range(1000):
        word = "".join(rng.choices(string.ascii_lowercase, k=10))
        cases.append([each.replace("W", word).replace("N", str(n)) for each in rng.choice(forms)])
    loaded = rules(*(f"{body}, action: deny" for body, *_ in cases))
    assert [loaded.rule(*operation) for _, *operation in cases] == [f"r{n}" for n in range(1000)]


def test_one_rule_may_look_for_many_words_within_names(rules):
    patterns = [f"**/*{letter}secret*" for letter in string.ascii_lowercase]
    assert rules(f"file: {{path: {patterns}}}, action: deny").rule("read", "/a/.qsecrets") == "r0"


def test_an_explosion_of_states_names_its_rule(rules):
    patterns = ["**/*.pem", "**/*a" + "?" * 30, "**/" + "long" * 100]
    with pytest.raises(InputError, match=r"policy.yaml:6: .*too complex.*'r1'"):
        rules(*(f"file: {{path: '{pattern}'}}, action: deny" for pattern in patterns))


@pytest.mark.parametrize(
    ("body", "count"),
    [("exec: {args: a}", abi.MAX_CONDITIONS), ("exec: {program: /a}", abi.MAX_RULES)],
)
def test_too_many_rules(rules, body, count):
    with pytest.raises(InputError, match=r"over the limit of \d+ rules"):
        rules(*[f"{body}, action: deny"] * count)
