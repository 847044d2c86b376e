"""Discovery, on stand-ins that leave the same traces as agents do and start in no time."""

import errno
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ebpf_agent.errors import InputError
from tests.gateways import free_address
from tests.kernel.discovering import model, watcher, watching  # noqa: F401 (fixtures)
from tests.kernel.harness import (
    ALICE,
    BOB,
    Died,
    Process,
    cli,
    deny_file,
    forked,
    make,
    read,
    spawn,
    until,
)

# ruff: noqa: F811

CLAUDE = ".local/share/claude/versions/2.1.0"
# A fork of this process is an interpreter too, and is named after the same script.
FORK = "pytest"


def install(path):
    """A copy of bash, which under another name is no shell, but can play any agent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy("/bin/bash", path))


def talk(model):
    return f": <>/dev/tcp/127.0.0.1/{model.server_port}"


def connect(model):
    socket.create_connection(model.server_address).close()


def dial_runtime(id):
    with socket.socket(socket.AF_UNIX) as own, suppress(FileNotFoundError):
        own.connect(f"/tmp/aa-runtime-{id}.sock")


def shells(count, **options):
    for _ in range(count):
        subprocess.run(":", shell=True, check=True, **options)


@contextmanager
def running(*command, **options):
    """Yields once the command has printed a line. It gets its own line when it is to go on."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, **options) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def send(*parts, host="127.0.0.1"):
    """To a listener of our own that nobody has listed. Returns its port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as server,
        socket.create_connection(server.getsockname()[:2]) as client,
    ):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for part in parts:
            client.sendall(part)
        return server.getsockname()[1]


def test_a_models_host_is_known_by_its_name_on_the_wire(watcher):
    split = hello("bedrock-runtime.eu-west-1.amazonaws.com")
    cases = [
        ("api.openai.com:{}", [hello("api.openai.com")], "::1"),
        ("bedrock-runtime.eu-west-1.amazonaws.com:{}", [split[:50], split[50:]], "127.0.0.1"),
        ("api.x.ai:{}", [b"GET / HTTP/1.1\r\nAccept: */*\r\nHost: API.x.ai\r\n\r\n"], "127.0.0.1"),
        ("openrouter.ai:443", [b"CONNECT openrouter.ai:443 HTTP/1.1\r\n\r\n"], "127.0.0.1"),
        (watcher.model.endpoint, [f"GET {watcher.model.url} HTTP/1.1\r\n\r\n".encode()], "::1"),
        (None, [hello("api.openai.com.example.com")], "127.0.0.1"),
        (None, [b"POST /v1/chat/completions HTTP/1.1\r\nHost: example.com\r\n\r\n"], "127.0.0.1"),
    ]
    expected = []
    for peer, parts, host in cases:
        port = forked(lambda parts=parts, host=host: send(*parts, host=host))
        expected += [("client", f"talks to a model at {peer.format(port)}")] if peer else []
    assert [(f["state"], f["evidence"][-1]) for f in watcher.inventory()] == expected
    assert watcher.daemon.violations() == []


def test_a_client_that_keeps_starting_shells_is_suspected_but_never_killed(watcher, model):
    watcher.configure(action="kill")
    steps = lambda: (shells(2), connect(model)), lambda: shells(1), lambda: shells(1), os.getpid
    with Process(*steps, uid=ALICE) as process:
        for state in "client", "client", "suspected":
            process.step()
            [agent] = watcher.agents().values()
            assert (agent.state, agent.pids, agent.user) == (state, [process.pid], "alice")
        assert process.step() == process.pid
    assert agent.evidence[-1] == "keeps starting shells after talking to the model"
    assert watcher.agents() == {}
    assert watcher.found() == [(FORK, "suspected")]
    records = [(e["op"], e["verdict"], e["instance"]) for e in watcher.daemon.events(uid=ALICE)]
    assert records == [
        ("discovery", "allow", agent.instance),
        ("discovery", "flag", agent.instance),
    ]


def test_look_alikes_are_at_most_clients(watcher, model, tmp):
    module = make(tmp / "site-packages/langgraph/__pycache__/graph.cpython-311.pyc")
    source = make(tmp / "node_modules/ai/dist/index.mjs")
    makefile = make(tmp / "Makefile", "all:\n\t@:;:\n\t@:;:\n\t@:;:\n")
    script = make(tmp / "script", "#!/usr/bin/env bash\n", 0o755)
    job = "export CLAUDECODE=1 AA_AGENT_ID=lead; sh -c ls; sh -c ls; :"

    forked(lambda: read(module))
    forked(lambda: (read(source), send(b"GET / HTTP/1.0\r\n\r\n"), shells(2)))  # a bundler
    assert spawn("sh", "-c", '"$0" -c "$1"', install(tmp / "runner"), job) == 0
    assert spawn(install(tmp / CLAUDE), "-c", "echo 2.1.0") == 0
    assert spawn(install(tmp / "goose"), "-c", "sh -c :; sh -c :; :") == 0
    assert watcher.found() == []

    assert spawn("bash", "-c", f"cat {module}; ({talk(model)}); sh -c :; sh -c :; :") == 0
    forked(lambda: (connect(model), spawn("make", "-f", makefile), spawn(script), spawn(script)))
    assert watcher.found() == [("bash", "client"), (FORK, "client")]


def test_a_renamed_agent_is_suspected_under_its_own_name(watcher, model, tmp):
    (tmp / ".codex").mkdir()
    script = f"{talk(model)}; : >{tmp}/.codex/log; CODEX_THREAD_ID=hush timeout 9 true; :"
    assert spawn("sh", "-c", 'CLAUDECODE=1 "$0" -c "$1"', install(tmp / "worker"), script) == 0
    [finding] = watcher.inventory()
    assert (finding["id"], finding["state"]) == ("codex", "suspected")
    assert finding["evidence"] == [
        f"runs {tmp}/worker",
        f"talks to a model at {model.endpoint}",
        "writes codex's state, in .codex",
        "gives its tools codex's variable CODEX_THREAD_ID",
    ]
    assert "hush" not in json.dumps(watcher.daemon.events())


def test_a_worker_is_its_parents_if_it_inherited_the_framework(watcher, model, tmp):
    module = make(tmp / "site-packages/crewai/crew.py")
    (tmp / ".gemini").mkdir()

    def parent(prepare):
        prepare()
        return os.getpid(), forked(lambda: (connect(model), os.getpid())[1])

    _, child = forked(lambda: parent(lambda: make(tmp / ".gemini/settings.json")))
    master, _ = forked(lambda: parent(lambda: read(module)))
    found = [(each["id"], each["state"], each["pid"]) for each in watcher.inventory()]
    assert found == [(FORK, "client", child), ("crewai", "ungoverned", master)]


def test_a_framework_is_found_even_with_a_model_that_nobody_listed(watcher, tmp):
    source = make(tmp / "lib/smolagents/__init__.py")
    forked(lambda: (read(source), send(b"POST /v1/chat/completions HTTP/1.1\r\n\r\n")))
    assert watcher.found() == [("smolagents", "ungoverned")]


def test_an_agent_that_has_exited_is_reported_in_full_and_once(watcher, model, tmp):
    unit = Path("/sys/fs/cgroup/system.slice/bot.service")
    unit.mkdir(parents=True)
    agent = install(tmp / CLAUDE)

    def start():
        (unit / "cgroup.procs").write_text("0")
        os.setuid(BOB)
        return spawn(agent, "-c", f"{talk(model)}; bash -c '{talk(model)}'; :")

    with stopped(watcher.daemon):
        assert forked(start) == 0
        unit.rmdir()
    [finding] = watcher.inventory()
    keys = "id", "state", "user", "workload", "program", "running"
    expected = "claude-code", "ungoverned", "bob", "bot.service", str(agent), False
    assert tuple(map(finding.get, keys)) == expected


def test_flag_traces_an_agent_from_then_on_and_refuses_nothing(watcher, model, tmp):
    key = make("/home/alice/.ssh/id_ed25519")
    with running(install(tmp / CLAUDE), "-c", f"{talk(model)}; echo; read; cat {key}") as process:
        agent = watcher.agents()["claude-code"]
        assert (agent.state, agent.profile) == ("ungoverned", "baseline-observe")
        assert f"talks to a model at {model.endpoint}" in agent.evidence
        assert process.communicate("\n")[0] == "content"
    [found] = watcher.daemon.events(op="discovery")
    assert (found["verdict"], found["instance"]) == ("flag", agent.instance)
    [denied] = watcher.daemon.events(op="read", verdict="deny")
    assert (denied["instance"], denied["enforced"]) == (agent.instance, False)


def test_a_stricter_action_reaches_what_was_only_listed(watcher, model, tmp):
    secret = make(tmp / "secret")
    module = make(tmp / "site-packages/crewai/crew.py")
    profiles = {"strict": {"rules": [{"id": "shut", **deny_file(secret)}]}}
    watcher.configure(action="inventory")
    with Process(lambda: (read(module), connect(model)), *[lambda: read(secret)] * 2) as process:
        process.step()
        agent = watcher.agents()["crewai"]
        assert (agent.state, agent.profile, process.step()) == ("ungoverned", "", 0)
        assert watcher.daemon.violations() == []

        watcher.configure(profiles, action="govern", profile="strict")
        assert watcher.agents()["crewai"].instance == agent.instance
        assert process.step() == errno.EACCES

        watcher.configure(profiles, action="kill")
        assert process.wait() == Died(signal.SIGKILL)
    assert watcher.found() == [("crewai", "ungoverned")]
    assert watcher.daemon.events(op="kill", instance=agent.instance)


def test_kill_spares_what_is_ignored_or_vouched_for(watcher, model, tmp):
    module = make(tmp / "site-packages/pydantic_ai/agent.py")
    profiles = {"open": {"run_by": {"users": "alice"}}}
    watcher.configure(profiles, action="kill", ignore=[{"user": "bob"}])

    def work():
        read(module)
        connect(model)

    with (
        Process(work, os.getpid, uid=BOB) as ignored,
        watcher.daemon.agent(work, os.getpid, profile="baseline") as assigned,
        watcher.daemon.agent(work, os.getpid, profile="open", uid=ALICE) as admitted,
        Process(work, uid=ALICE) as stranger,
    ):
        for process in ignored, assigned, admitted:
            process.step()
        stranger.start_step()
        assert stranger.wait() == Died(signal.SIGKILL)
        with watcher.daemon.agent(profile="baseline", uid=ALICE) as claimant:
            assert claimant.wait() == Died(signal.SIGKILL)
        assert all(each.step() == each.pid for each in (ignored, assigned, admitted))
    assert watcher.found() == [("pydantic-ai", "ungoverned")]


def test_govern_binds_a_claimant_too(watcher, tmp):
    secret = make(tmp / "secret")
    profiles = {"strict": {"rules": [{"id": "shut", **deny_file(secret)}]}}
    watcher.configure(profiles, action="govern", profile="strict")
    with watcher.daemon.agent(lambda: read(secret), profile="baseline", uid=ALICE) as claimant:
        assert claimant.record["profiles"] == ["baseline", "strict"]
        assert claimant.step() == errno.EACCES


def test_agents_and_mcp_servers_that_an_agent_starts_are_its_sub_agents(watcher, model, tmp):
    claude, server = install(tmp / CLAUDE), install(tmp / "mcp-server-git")
    library = make(tmp / "site-packages/mcp/server/stdio.py")
    notes = make(tmp / "notes/main.py", f"open('{library}'); print(flush=True); open(0).read()")
    python = sys.executable, "-IS", notes
    pause = "-c", "echo; read"
    kept = []

    def start(*commands):
        for command in commands:
            kept.append(running(*command))
            kept[-1].__enter__()

    commands = (claude, *pause), (server, *pause), python, ("sh", "-c", '"$@"; :', "sh", *python)
    with watcher.daemon.agent(lambda: start(*commands), id="lead", profile="baseline") as lead:
        lead.step()
        agents = watcher.daemon.call("agents")
    assert [(a.id, a.state, a.profile, len(a.pids)) for a in agents] == [
        ("lead", "registered", "baseline", 3),
        ("lead/claude-code", "registered", "baseline", 1),
        ("lead/mcp-server-git", "registered", "baseline", 1),
        ("lead/mcp-notes", "registered", "baseline", 1),
    ]
    assert watcher.found() == []


def test_the_agent_that_run_starts_is_not_its_own_sub_agent(watcher, model, tmp):
    wrapper = install(tmp / "node_modules/@openai/codex/bin/codex.js")
    real = install(tmp / "vendor/x86_64/bin/codex")
    script = f"{real} -c '{talk(model)}; echo >&2; read'; :"
    command = "timeout", "60", wrapper, "-c", script
    (ready, told), (waits, go) = os.pipe(), os.pipe()

    def start():
        os.dup2(waits, 0)
        os.dup2(told, 2)
        os.execvp("timeout", command)

    with watcher.daemon.agent(start, id="lead", profile="baseline") as lead:
        lead.start_step()
        os.read(ready, 1)
        [agent] = watcher.agents().values()
    for descriptor in ready, told, waits, go:
        os.close(descriptor)
    assert (agent.id, len(agent.pids)) == ("lead", 3)
    assert "is the program of codex" in agent.evidence


def test_an_sdk_wraps_an_agent_and_may_claim_its_id(watcher, model, tmp):
    sdk = make(tmp / "site-packages/agent_assembly/_core.abi3.so")
    guard = make(tmp / "node_modules/agentguard/dist/index.js")
    env = {"AA_AGENT_ID": "billing"}
    with (
        Process(lambda: (read(sdk), dial_runtime(tmp.name)), uid=ALICE) as by_socket,
        running(install(tmp / CLAUDE), "-c", f"{talk(model)}; echo; read", env=env),
        watcher.daemon.agent(lambda: read(guard), id="guarded", profile="baseline") as guarded,
        watcher.daemon.agent(id="bare", profile="baseline"),
    ):
        by_socket.step()
        guarded.step()
        agents = watcher.agents()
    assert {id: (agent.identity, agent.wrapped) for id, agent in agents.items()} == {
        f"{tmp.name}@alice": ("claimed", True),
        "billing@root": ("claimed", False),
        "guarded": ("assigned", True),
        "bare": ("assigned", False),
    }


def test_an_sdk_has_time_to_register_where_there_is_a_relay(watcher, model, tmp):
    sdk = make(tmp / "site-packages/agent_assembly/_core.abi3.so")
    gateway = {"kind": "assembly", "address": free_address(), "team": "t", "relay": free_address()}
    watcher.configure(deciders={"aa": gateway}, action="kill")
    with Process(lambda: (read(sdk), dial_runtime(tmp.name)), lambda: connect(model)) as process:
        process.step()
        assert watcher.found() == []
        process.start_step()
        assert process.wait() == Died(signal.SIGKILL)
    assert watcher.found() == [(f"{tmp.name}@root", "ungoverned")]


def test_users_add_signatures(watcher, model, tmp):
    signatures = make(tmp / "more.yaml", "agents: {acme: {programs: '**/acme/bot-*'}}")
    script = make(tmp / "acme/bot-1", f"#!/bin/bash\n{talk(model)}", 0o755)
    (tmp / "link").symlink_to(script)
    watcher.configure(signatures=signatures)
    assert spawn(tmp / "link") == 0
    assert watcher.found() == [("acme", "ungoverned")]

    signatures.write_text("agents:\n  acme: {program: /opt/bot}")
    with pytest.raises(InputError, match=r"more\.yaml:2: unknown key 'program'"):
        watcher.daemon.call("reload")
    watcher.configure()


def test_a_restart_finds_older_agents_and_keeps_the_inventory(watcher, model, tmp):
    daemon = watcher.daemon
    forked(lambda: connect(model), uid=ALICE)
    assert watcher.found() == [(FORK, "client")]
    script = make(
        tmp / "bot.py",
        f"import _socket\nif 0:\n import langgraph\ns = _socket.socket()\n"
        f"s.connect({model.server_address}); print(flush=True); input()",
    )
    daemon.stop()
    with (
        running(install(tmp / CLAUDE), "-c", "echo; read"),
        running(sys.executable, "-IS", script),
    ):
        daemon.start()
        until(lambda: len(watcher.agents()) == 2)
        evidence = watcher.agents()["langgraph"].evidence
    assert evidence[1:] == [
        "was running before the daemon",
        "loads langgraph",
        f"talks to a model at {model.endpoint}",
    ]
    expected = {(FORK, "client"), ("claude-code", "ungoverned"), ("langgraph", "ungoverned")}
    assert set(watcher.found()) == expected
    assert daemon.events(op="heartbeat")


@pytest.mark.slow
def test_a_user_sees_only_their_own_findings(watcher, model, as_user):
    for uid in ALICE, BOB:
        forked(lambda: connect(model), uid=uid)
    call = f"[x.decode() for x in api.export(api, {watcher.daemon.mark})]"
    imported = "__import__('ebpf_agent.api.inventory_client').api.inventory_client.export"
    [lines] = as_user(BOB, call.replace("api.export", imported))
    assert [json.loads(line).get("user") for line in lines] == ["bob", None]
    table = cli("inventory", "--since", "1m").stdout
    assert "alice" in table and f"talks to a model at {model.endpoint}" in table


@pytest.mark.slow
def test_lost_sightings_are_a_gap(watcher, model, tmp):
    module = make(tmp / "site-packages/crewai/crew.py")
    with stopped(watcher.daemon):
        script = f"for ((i = 0; i < 2000; i++)); do (: >{tmp}/.claude.json); done"
        assert spawn(install(tmp / "node"), "-c", script) == 0
    [gap] = watcher.daemon.events(op="gap")
    assert 0 < gap["count"] < 2000
    forked(lambda: (read(module), connect(model)))
    assert watcher.found() == [("crewai", "ungoverned")]
