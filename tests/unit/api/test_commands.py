"""The commands other than `run`, as a user meets them."""

import json
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from ebpf_agent.audit.settings import Settings
from ebpf_agent.cli.main import main
from ebpf_agent.errors import InputError

HOSTILE = "/tmp/é\x1b[2J\n\r\x7f\x9b\u202e\u2028\udcff\U000e0041"


def objects(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    "command", ["status", "ps", "events", "kill a", "policy reload", "register --pid 1 --id a"]
)
def test_a_missing_daemon_is_one_line_with_the_remedy(cli, command):
    result = cli(*command.split())
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "sudo ebpf-agent daemon" in line


def test_version(cli):
    assert cli("--version").stdout.startswith("ebpf-agent 0.")


def test_status(daemon, cli):
    assert objects(cli("status", "--json"))[0]["events_lost"] == 0
    daemon.state = replace(daemon.state, enforcing=False, policy_error="p.yaml:3: bad")
    result = cli("status", "--wait", "0.2")
    assert result.returncode == 1
    assert "NOT enforcing" in result.stdout
    assert "p.yaml:3: bad" in result.stdout


def test_status_waits_for_the_daemon(cli, request):
    process = cli.start("status", "--wait", "60")
    request.getfixturevalue("daemon")
    assert process.wait() == 0


def test_ps_draws_the_lineage(daemon, cli):
    lead = daemon.add("lead")
    first = daemon.add("lead/a", under=lead)
    daemon.add("gone/orphan", parent="gone", parent_instance="dead")
    daemon.add("lead/b", under=lead)
    daemon.add("lead/a/x", under=first)
    tree = ["lead", "├─ lead/a", "│  └─ lead/a/x", "└─ lead/b", "gone/orphan"]
    assert [line[:14].rstrip() for line in cli("ps").stdout.splitlines()] == ["AGENT", *tree]
    assert [one["parent"] for one in objects(cli("ps", "--json"))][:3] == [None, "lead", "lead/a"]


def test_register_kill_and_reload(daemon, cli):
    assert "instance 0000, with 1 process" in cli("register", "--pid", "42", "--id", "a").stdout
    assert cli("kill", "a").stdout == "Killed 1 process in 1 instance: 0000\n"
    assert cli("kill", b"\xff").returncode == 1
    assert cli("policy", "reload").stdout == "Loaded built-in (1 profile, 12 rules, digest 9c1e)\n"
    daemon.failure = InputError("p.yaml:3: \x1b")
    result = cli("policy", "reload")
    assert (result.returncode, result.stderr) == (2, "ebpf-agent: p.yaml:3: \\x1b\n")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "/old /key /bin/ls"),
        ("--agent other", "/bin/ls"),
        ("--since 1h", "/key /bin/ls"),
        ("--until 1h", "/old"),
        ("--since 2001-09-09T01:46:39Z --until 2001-09-09T03:46:41+02:00", "/old"),
        ("--since 999999999d --until 9999-01-01", "/old /key /bin/ls"),
        ("--op EXEC", "/bin/ls"),
        ("--target /k*", "/key"),
        ("--verdict deny --verdict flag", "/key /bin/ls"),
    ],
)
def test_event_filters(daemon, cli, options, expected):
    daemon.happen(target="/old", time=10**18)
    daemon.happen(target="/key", verdict="deny")
    daemon.happen(target="/bin/ls", op="exec", agent="other", lineage=("other",), verdict="flag")
    found = objects(cli("events", "--json", *options.split()))
    assert [event["target"] for event in found] == expected.split()


def test_a_bad_time_is_a_usage_error(cli):
    result = cli("events", "--since", "yesterday")
    assert result.returncode == 2
    assert "like 10m" in result.stderr


def test_an_event_in_words(daemon, cli):
    daemon.happen(
        time=10**18,
        pid=7,
        op="exec",
        target="/bin/sh",
        args=["sh", "-c", "a b"],
        verdict="deny",
        enforced=False,
        rule="r",
        reason="No.",
        count=2,
    )
    daemon.happen(time=10**18, op="retention", agent="", more={"removed": 12})
    assert cli("events").stdout == (
        "2001-09-09T01:46:40.000Z (deny) lead[7] exec /bin/sh -c 'a b' (2 times)  # r: No.\n"
        "2001-09-09T01:46:40.000Z allow  -[0] retention (removed 12)\n"
    )


@pytest.mark.parametrize("text", [HOSTILE, HOSTILE.replace("\udcff", "")])
def test_an_agents_text_is_harmless_and_whole(daemon, cli, text):
    daemon.happen(op="exec", target=text, args=["x", text])
    daemon.add(text, workspace=text)
    for command, lines in ("events", 1), ("events --json", 1), ("ps", 2), ("ps --json", 1):
        output = cli(*command.split(), text=False).stdout.decode()
        assert output.count("\n") == lines
        assert output.replace("\n", "").isprintable()
    assert objects(cli("events", "--json"))[0]["args"] == ["x", text]
    assert objects(cli("ps", "--json"))[0]["workspace"] == text


def test_follow_prints_at_once_and_ends_quietly(daemon, cli):
    cli.argv = ("env", "--default-signal=INT", *cli.argv)
    process = cli.start("events", "--follow")
    for target in "/first", "/second":
        daemon.loop.call_soon_threadsafe(lambda target=target: daemon.happen(target=target))
        daemon.loop.call_soon_threadsafe(daemon.flush)
        assert target in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.wait(), process.stderr.read()) == (130, "ebpf-agent: interrupted\n")


def test_a_closed_pipe_and_a_full_disk(daemon, cli):
    daemon.happen()
    process = cli.start("events")
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")
    with Path("/dev/full").open("w") as full:
        process = cli.start("events", stdout=full)
    assert process.wait() == 1
    assert process.stderr.read().count("\n") == 1


def test_daemon_takes_flags_and_variables(monkeypatch):
    calls = []
    monkeypatch.setattr("ebpf_agent.cli.host.run", lambda *arguments: calls.append(arguments))
    variables = {"EBPF_AGENT_POLICY": "p", "EBPF_AGENT_SENSOR": "lsm", "EBPF_AGENT_NODE": "n1"}
    CliRunner().invoke(main, ["daemon", "--node", "n2"], env=variables)
    assert calls == [(Path("p"), Path("/var/lib/ebpf-agent"), "lsm", "n2", Settings())]
    variables = {
        "EBPF_AGENT_LOG_MAX_SIZE": "1.5GiB",
        "EBPF_AGENT_LOG_MAX_AGE": "0",
        "EBPF_AGENT_EXPORT_STDOUT": "true",
        "EBPF_AGENT_OTLP_ENDPOINT": "https://example.com:4318",
        "EBPF_AGENT_OTLP_HEADERS": "Authorization=Basic%20YQ==, x-team=a\n",
        "EBPF_AGENT_METRICS_ADDRESS": "[::1]:9464",
    }
    CliRunner().invoke(main, ["daemon"], env=variables)
    headers = ("Authorization", "Basic YQ=="), ("x-team", "a")
    url = "https://example.com:4318"
    assert calls[1][-1] == Settings(3 << 29, 0, True, url, headers, ("::1", 9464))


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--log-max-size", "lots", "like 500M"),
        ("--log-max-size", "500", "too small"),
        ("--log-max-age", "30", "as in 30d"),
        ("--otlp-endpoint", "example.com:4318", "like https://"),
        ("--otlp-endpoint", "https://bob:hunter2@example.com", "EBPF_AGENT_OTLP_HEADERS"),
        ("--otlp-headers", "Authorization: hunter2", "NAME=VALUE"),
        ("--metrics-address", "9464", "like 127.0.0.1:9464"),
    ],
)
def test_a_bad_flag_of_the_daemon_is_explained(monkeypatch, option, value, message):
    monkeypatch.setattr("ebpf_agent.cli.host.run", None)
    result = CliRunner().invoke(main, ["daemon", option, value])
    assert result.exit_code == 2
    assert message in result.output and "hunter2" not in result.output


@pytest.mark.parametrize(("ok", "status"), [(True, 0), (False, 1)])
def test_doctor_fails_if_any_finding_does(monkeypatch, ok, status):
    findings = [SimpleNamespace(name=name, ok=ok or name == "b", detail="d") for name in "ab"]
    monkeypatch.setattr("ebpf_agent.cli.host.examine", lambda: iter(findings))
    result = CliRunner().invoke(main, ["doctor"])
    assert (result.exit_code, result.output.splitlines()[1]) == (status, "ok    b: d")
