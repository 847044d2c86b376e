import json
import textwrap

import pytest
from click.testing import CliRunner

from ebpf_agent.audit.event import Event
from ebpf_agent.cli.main import main
from ebpf_agent.cli.policy_offline import compile_file
from ebpf_agent.policy import advice, walker
from tests.logs import to_json

WORKSPACE = "/home/alice/project"
SECOND = 10**9


class Log:
    """A file of events as the daemon writes them, a second apart."""

    def __init__(self, path):
        self.path, self.lines, self.time = path, [], 1_800_000_000 * SECOND
        self.current = {}

    def start(self, agent="bot", profile="p", workspace=WORKSPACE, parent=None):
        lineage = (*(parent["lineage"] if parent else ()), agent)
        layers = [
            *(parent["layers"] if parent else ()),
            {"profile": profile, "workspace": workspace},
        ]
        self.current = {"agent": agent, "instance": f"{len(self.lines):04x}", "lineage": lineage}
        if parent:
            self.current["ancestors"] = (*parent.get("ancestors", ()), parent["instance"])
        self.add("start", profile, more={"layers": layers})
        return self.current | {"layers": layers}

    def resume(self, run):
        self.current = {key: value for key, value in run.items() if key != "layers"}

    def add(self, op, *targets, **fields):
        for target in targets:
            self.time += SECOND
            usual = {"id": len(self.lines) + 1, "time": self.time, "program": "/usr/bin/cat"}
            event = Event(node="n", op=op, target=target, **usual | self.current | fields)
            self.lines.append(to_json(event) + b"\n")

    def save(self):
        self.path.write_bytes(b"".join(self.lines))
        return self.path


class Drafted:
    """A printed policy, loaded as the daemon would load it."""

    def __init__(self, result, path):
        assert result.exit_code == 0, result.output
        self.text, self.notes, self.path = result.stdout, result.stderr, path
        path.write_text(self.text)
        policy, self.compiled = compile_file(path)
        assert list(advice.warnings(policy)) == []
        self.profile = list(policy.profiles)[-1]

    def allows(self, op, target, *args, workspace=WORKSPACE, **more):
        verdict = walker.check(
            self.compiled, self.profile, op, target, args, workspace=workspace, **more
        )
        return not verdict.refused

    def allowed(self, op, *targets, **more):
        return [target for target in targets if self.allows(op, target, **more)]


@pytest.fixture
def command():
    def run(*words, **options):
        words = ["policy", *map(str, words)]
        return CliRunner().invoke(main, words, catch_exceptions=False, **options)

    return run


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "events.jsonl")


@pytest.fixture
def drafted(command, tmp_path):
    return lambda *words: Drafted(command(*words), tmp_path / "draft.yaml")


class Simulated:
    def __init__(self, result):
        self.status = result.exit_code
        assert self.status in (0, 1), result.output
        objects = list(map(json.loads, result.stdout.splitlines()))
        self.groups = [each for each in objects if each["kind"] == "change"]
        self.changes = [
            (c["was"], c["now"], c["rule"], c["agent"], c["count"]) for c in self.groups
        ]
        self.doubts = {each["doubt"]: each["count"] for each in objects if each["kind"] == "doubt"}
        self.replayed = objects[-1]["replayed"]


@pytest.fixture
def sim(command, log, tmp_path):
    """Replays the log against the profile `p`, whose rules get the ids r0, r1 and so on."""

    def run(*bodies, options=(), more="", **settings):
        lines = ["version: 1", "profiles:", "  p:", "    rules:"]
        lines += [f"      - {{id: r{n}, {body}}}" for n, body in enumerate(bodies)]
        lines += [f"    {key}: {value}" for key, value in settings.items()]
        lines += [textwrap.indent(more, "  ")]
        lines += ["deciders: {gate: {kind: agentguard, address: '127.0.0.1:9443'}}"]
        (file := tmp_path / "new.yaml").write_text("\n".join(lines))
        return Simulated(command("sim", file, "--events", log.save(), "--json", *options))

    return run
