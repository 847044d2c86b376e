"""What each command costs, on a small state and on a large one."""

import math
import shutil
import sys
import time
from contextlib import closing

from click.testing import CliRunner

from bench import log
from bench.daemon import FILES, Daemon
from bench.probe import Probe
from ebpf_agent.cli.main import main
from tools.steps import CACHE

LARGE_LOG = CACHE / "bench-log"
EVENTS = 5_000_000

# Between them, they make every call of the API but those that answer an approval.
COMMANDS = [
    "status",
    "ps",
    "inventory",
    "approvals",
    "events --agent deny",
    "events --verdict kill",
    "events --target *.pem",
    "why",
    "report --agent deny --html -",
    "policy learn --agent deny",
    "policy sim {policy} --agent deny",
    "policy reload",
    "audit key --state-dir {state}",
    "register --pid {pid} --id late",
    "freeze deny",
    "thaw deny",
    "quarantine deny",
    "release deny",
    "kill deny",
]


def make_large_log() -> None:
    """On the host, where it takes a minute and not an hour."""
    shutil.rmtree(LARGE_LOG, ignore_errors=True)
    with closing(log.Log(LARGE_LOG)) as large:
        large.fill(EVENTS)


def costs(daemon: Daemon) -> dict[str, float]:
    """The CPU time of the command, less Python's start, and of the daemon."""
    figures = {}
    with Probe("deny") as agent, Probe() as bystander:
        agent.start("open", f"{FILES}/canary")
        agent.result()
        agent.do("open", "/etc/passwd")
        facts = {"policy": daemon.policy_file, "state": daemon.state_dir, "pid": bystander.pid}
        for command in COMMANDS:
            daemon.settle()
            before = daemon.cpu_time() + time.process_time_ns()
            result = CliRunner().invoke(main, command.format(**facts).split())
            figures[command] = daemon.cpu_time() + time.process_time_ns() - before
            if result.exit_code:
                print(f"{command} failed: {result.output or result.exception!r}", file=sys.stderr)
                figures[command] = math.nan
    return figures


def restart(daemon: Daemon, *, large: bool) -> float:
    """Returns the CPU time of the start."""
    daemon.stop()
    if large:
        daemon.state_dir = daemon.state_dir.with_name("large")
        shutil.copytree(LARGE_LOG, daemon.state_dir)
    daemon.start()
    daemon.settle()
    return daemon.cpu_time()
