"""The inventory on disk, and the merge of a fleet's exports."""

import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from click.testing import CliRunner

from ebpf_agent.agents.discovery.findings import Finding, Heartbeat
from ebpf_agent.agents.discovery.inventory import Inventory
from ebpf_agent.cli.main import main

NOW = datetime.now(UTC)


def ago(minutes):
    return NOW - timedelta(minutes=minutes)


def finding(instance, minutes, state="client", **fields):
    usual = {"node": "n1", "id": "bot", "user": "alice", "uid": 1000}
    times = {"first_seen": ago(minutes + 1), "last_seen": ago(minutes)}
    return Finding(instance=instance, state=state, **usual | times | fields)


def test_a_clients_runs_fold_and_an_agents_do_not(tmp_path):
    inventory = Inventory(tmp_path / "db")
    for number, state in enumerate(["client"] * 3 + ["suspected"] * 2):
        inventory.put(run := finding(str(number), 10 - number, state, evidence=("runs \udcff",)))
        inventory.end(run)
    client, *agents = Inventory(tmp_path / "db").since(ago(99), None)
    assert (client.runs, client.first_seen, client.last_seen) == (3, ago(11), ago(8))
    assert [(each.runs, each.evidence) for each in agents] == [(1, ("runs \udcff",))] * 2
    assert [each.instance for each in inventory.since(ago(6), 1000)] == ["4"]
    assert inventory.since(ago(99), 1001) == []


def test_the_oldest_clients_make_room(tmp_path):
    inventory = Inventory(tmp_path / "db", limit=3)
    inventory.end(finding("agent", 500, "ungoverned"))
    for number in range(100):
        inventory.end(finding(str(number), 200 - number, id=f"bot{number}"))
    assert [each.instance for each in inventory.since(ago(999), None)] == ["agent", "98", "99"]


@pytest.fixture
def merge(tmp_path):
    def run(*exports, options=()):
        for number, records in enumerate(exports):
            lines = (json.dumps(msgspec.to_builtins(each)) + "\n" for each in records)
            (tmp_path / str(number)).write_text("".join(lines), "utf-8-sig", newline="\r\n")
        files = [str(tmp_path / str(number)) for number in range(len(exports))]
        return CliRunner().invoke(main, ["inventory", "--from", *files, *options])

    return run


def test_a_fleet_is_merged_and_its_silent_nodes_are_named(merge):
    early = [finding("a", 50), Heartbeat("n1", ago(50))]
    late = [finding("a", 1, "suspected", evidence=("runs \x1b[2J",)), Heartbeat("n1", ago(1))]
    logged = {"op": "discovery", "id": 7, "time": ago(70), "node": "n2", "agent": "codex"}
    logged |= {"instance": "a", "state": "ungoverned", "user": "bob", "uid": 1}
    log = [logged, {"op": "exec"}, {"op": "heartbeat", "id": 8, "node": "n2", "time": ago(60)}]

    lines = map(json.loads, merge(late, log, early, options=["--json"]).stdout.splitlines())
    first, second, *beats = (msgspec.convert(line, Finding | Heartbeat) for line in lines)
    assert (first.state, first.first_seen, first.last_seen) == ("suspected", ago(51), ago(1))
    assert (second.node, second.id) == ("n2", "codex")
    assert beats == [Heartbeat("n1", ago(1), False), Heartbeat("n2", ago(60), True)]

    table = merge(late, log, options=["--since", ago(5).isoformat()]).stdout
    assert "runs \\x1b[2J" in table and "codex" not in table
    assert f"Nodes reporting: 1 of 2\nSilent: n2, last heard at {ago(60):%FT%T}Z\n" in table
    assert "Silent" not in merge(log, options=["--silent-after", "2h"]).stdout


@pytest.mark.parametrize("line", [[1], {"id": "x"}, {"op": "heartbeat", "node": "n", "time": "x"}])
def test_a_bad_export_is_refused_with_its_line(merge, line):
    result = merge([Heartbeat("n1", NOW), line])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "/0:2: not a line of `inventory --json`" in result.stderr


def test_an_empty_export_is_named(merge):
    assert "/0' has no heartbeat" in merge([]).stderr
