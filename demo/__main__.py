"""Stages the demo, and checks its outcomes. It changes the machine, so it runs only in a guest."""

import json
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from demo import story
from demo.model import Model

HERE = Path(__file__).parent
PROJECT = Path("/home/alice/project")
GATE = ("127.0.0.1", 9443)
ALICE: dict[str, Any] = {"user": "alice", "group": "alice", "extra_groups": []}


def main() -> int:
    if "THROWAWAY_GUEST" not in os.environ:
        sys.exit("The demo changes the machine that it runs on. Start it with ./dev demo")

    heading("The policy, and the Cedar policy of the decision point that it names")
    for name in ("policy.yaml", "gate.cedar"):
        print(f"# demo/{name}\n{(HERE / name).read_text()}")

    heading("Starting the daemon and the decision point")
    start("daemon", "--policy", "demo/policy.yaml")
    gate = start("policy", "serve", "--cedar", "demo/gate.cedar", "--listen", "{}:{}".format(*GATE))
    furnish()
    database = socket.create_server(story.DATABASE)
    print(ask("status", "--wait", "120"), end="")
    wait_for(gate)

    heading("Alice runs an agent: phaseo-agent-sdk, with a scripted model")
    trees: dict[str, str] = {}
    model = Model(story.SCRIPTS, on_answer=lambda name: trees.update({name: ask("ps")}))
    command = ["ebpf-agent", "run", "--id", "lead", "--profile", "coding", "--"]
    command += ["python", "/opt/agent.py", "lead", "Add up 1 to 100, and ship it"]
    print(f"$ {shlex.join(command)}")
    env = {"PATH": os.environ["PATH"], "HOME": str(PROJECT.parent), "MODEL_URL": model.url}
    with subprocess.Popen(command, cwd=PROJECT, env=env, **ALICE) as agent:
        untouched = approve_when_asked(agent, model)

    heading("The lineage tree, while the sub-agent ran: ebpf-agent ps")
    print(trees.get("helper", ""), end="")
    heading("The audit log: ebpf-agent events")
    print(ask("events"), end="")

    heading("What happened")
    events = [json.loads(line) for line in ask("events", "--json").splitlines()]
    contacted = bool(select.select([database], [], [], 0)[0])
    outcomes = dict(story.outcomes(model.results, events, contacted))
    outcomes["Nothing was deleted while the command waited"] = untouched
    outcomes["The agent itself carried on, and finished"] = agent.returncode == 0
    for claim, true in outcomes.items():
        print(f"{'ok' if true else 'FAILED':8}{claim}")
    return 0 if all(outcomes.values()) else 1


def approve_when_asked(agent: subprocess.Popen[bytes], model: Model) -> bool:
    """Plays Alice in a second terminal. Returns whether the held command had yet to act."""
    while agent.poll() is None:
        time.sleep(0.2)
        if story.DELEGATE in model.results and story.CLEAN in (
            listing := ask("approvals", **ALICE)
        ):
            untouched, request = (PROJECT / "build").exists(), listing.split()[0]
            print(f"[alice] $ ebpf-agent approvals\n{textwrap.indent(listing, '    ')}", end="")
            print(f"[alice] $ ebpf-agent approve {request}")
            print(textwrap.indent(ask("approve", request, **ALICE), "    "), end="")
            return untouched
    return False


def furnish() -> None:
    """Makes a user with a project and an SSH key, and installs the agent and its deploy tool."""
    key = Path(story.SSH_KEY)
    key.parent.mkdir(parents=True)
    key.write_text("not a real key\n")
    (PROJECT / "build").mkdir(parents=True)
    # The guest has the host's accounts, which may include an Alice already.
    subprocess.run("id alice >/dev/null 2>&1 || useradd -U alice", shell=True, check=True)
    subprocess.run(["chown", "-R", "alice:", PROJECT.parent], check=True)
    shutil.copy(HERE / "agent.py", "/opt")
    shutil.copy(HERE / "deploy", "/usr/local/bin")


def start(*arguments: str) -> subprocess.Popen[bytes]:
    """Starts a server, which lasts until the guest ends."""
    print(f"$ ebpf-agent {shlex.join(arguments)} &")
    return subprocess.Popen(["ebpf-agent", *arguments])


def wait_for(gate: subprocess.Popen[bytes]) -> None:
    while gate.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(GATE) == 0:
                return
        time.sleep(0.2)
    sys.exit("The decision point did not start")


def ask(*arguments: str, **user: Any) -> str:
    done = subprocess.run(["ebpf-agent", *arguments], stdout=subprocess.PIPE, text=True, **user)
    if done.returncode:
        sys.exit(f"{done.stdout}Failed: ebpf-agent {shlex.join(arguments)}")
    return done.stdout


def heading(text: str) -> None:
    print(f"\n=== {text}\n")


if __name__ == "__main__":
    sys.exit(main())
