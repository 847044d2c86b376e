"""The guest's half: takes the measurements, and prints each as a line of JSON.

Figures are nanoseconds of the guest's clock, which are instructions under `-icount`.
Usage: python -m bench.measure NAME...
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Collection, Mapping

from bench import commands, operations, profile, work
from bench.daemon import FILES, RULES, Daemon, Watcher, policy
from bench.operations import FILE, ROWS
from bench.probe import DIRECTORY, Probe, enrolment
from tools.programs import bcc

FLOOD = 100_000
AGENTS = 1000
SNOOPED = ("open", "scatter", "create")  # the rows whose batches fit in opensnoop's buffer
FLOATING = {"id": "anywhere", "file": {"path": "**/*.p12"}, "action": "deny"}
VARIED = ("reopen", "open", "create", "connect", "spawn")


def main(names: Collection[str]) -> None:
    if "THROWAWAY_GUEST" not in os.environ:
        sys.exit("The benchmark loads BPF programs. Start it with ./dev bench")
    rows = [name for name in ROWS if name in names]
    jobs = [name for name in work.JOBS if name in names]
    varied = [name for name in rows if name in VARIED] if "variants" in names else []
    daemon = Daemon()  # first, since its cgroup makes the kernel account for everyone's memory
    measure_bare(rows, varied, jobs, names)

    daemon.policy_file.write_text(policy(RULES))
    daemon.start()
    tell("host", "title", f"Linux {os.uname().release}, {daemon.call('status').sensor} sensor")
    if "idle" in names:
        tell("daemon", "idle_percent", daemon.idle_percent())
        tell("daemon", "idle_megabytes", daemon.megabytes())
        tell("daemon", "kernel_megabytes", daemon.kernel_megabytes())
        if not os.uname().release.startswith("6.1."):
            tell("daemon", "map_megabytes", daemon.map_megabytes())
    daemon.confirm_enforcement()
    tell_all("governed", {name: operations.governed(name, daemon) for name in rows})
    for name in jobs:
        own, recording = work.cost(name, daemon)
        tell("governed", name, own + recording)
        tell("recording", name, recording)
    if "profile" in names:
        tell_all("profile", profile.of_rows(rows) if rows else {})
        tell_all("profile", {name: profile.of_job(name, daemon) for name in jobs})
    if varied:
        measure_variants(daemon, varied, jobs)
    if "flood" in names:
        measure_flood(daemon)
    if "commands" in names:
        commands.costs(daemon)  # imports them
        tell("small", "daemon", commands.restart(daemon, large=False))
        tell_all("small", commands.costs(daemon))
    if "crowd" in names or "commands" in names:
        measure_crowd(daemon, varied, names)


def measure_bare(
    rows: list[str], varied: list[str], jobs: list[str], names: Collection[str]
) -> None:
    tell_all("bare", {name: operations.bare(name) for name in rows})
    tell_all("bare, long", {name: operations.bare(name, deep=True) for name in varied})
    if jobs:
        work.unpack()
    for name in jobs:
        work.cost(name)  # fills the kernel's caches
        tell("bare", name, sum(work.cost(name)))
    if "landlock" in names:
        tell_all("landlock", {name: operations.bare(name, landlock=True) for name in rows})
    if "opensnoop" in names:
        measure_opensnoop([name for name in rows if name in SNOOPED])


def measure_opensnoop(rows: list[str]) -> None:
    subprocess.run(["mount", "-t", "debugfs", "debugfs", "/sys/kernel/debug"], check=True)
    output = DIRECTORY / "opensnoop"
    with output.open("w") as file, subprocess.Popen([bcc.tool("opensnoop")], stdout=file) as tool:
        while "PID" not in output.read_text():
            if tool.poll() is not None:
                sys.exit("bench: opensnoop did not start")
            time.sleep(1)
        watcher = Watcher()
        watcher.process = tool
        with Probe() as probe:
            tell_all("opensnoop", {name: operations.cost(name, probe, watcher) for name in rows})
        tool.kill()


def measure_variants(daemon: Daemon, rows: list[str], jobs: list[str]) -> None:
    def measure(variant: str, **options: object) -> None:
        tell_all(variant, {name: operations.governed(name, daemon, **options) for name in rows})

    measure("long", deep=True)
    measure("depth 10", depth=10)
    measure("strict", profile="strict")
    for count in 1, 1000:
        daemon.set_rules(count)
        measure(f"{count} rules")
    daemon.set_rules(RULES, FLOATING)  # now every new file's name must be read
    measure("floating")
    tell_all("floating", {name: sum(work.cost(name, daemon)) for name in jobs})
    daemon.set_rules()


def measure_flood(daemon: Daemon) -> None:
    files = f"{FILES}/{FILE}", 9 * 10**7, FLOOD
    with Probe() as helper, Probe("flag") as agent:
        helper.do("prepare", *files)
        before, start = daemon.call("status"), daemon.settle()
        daemon.reset_peak()
        agent.do("open", *files)
        used = daemon.settle() - start
        tell("daemon", "flood_megabytes", daemon.megabytes("VmHWM"))
        after = daemon.call("status")
    stored = after.events - before.events
    tell("daemon", "per_event", used / stored)
    tell("daemon", "lost", max(after.events_lost - before.events_lost, FLOOD - stored))


def measure_crowd(daemon: Daemon, rows: list[str], names: Collection[str]) -> None:
    with Probe() as parent:
        before, resident, kernel = daemon.settle(), daemon.megabytes(), daemon.kernel_megabytes()
        parent.do("lasting-agent", enrolment("idler-%d", "allow"), count=AGENTS)
        tell("daemon", "per_agent", (daemon.settle() - before) / AGENTS)
        time.sleep(5)  # until it has looked at each of them once
        tell("daemon", "crowd_percent", daemon.idle_percent(20))
        tell("daemon", "crowd_megabytes", daemon.megabytes() - resident)
        tell("daemon", "crowd_kernel_megabytes", daemon.kernel_megabytes() - kernel)
        tell_all("crowd", {name: operations.governed(name, daemon) for name in rows})
        if "commands" in names:
            tell("large", "daemon", commands.restart(daemon, large=True))
            tell_all("large", commands.costs(daemon))


def tell(column: str, row: str, figure: object) -> None:
    print(json.dumps([column, row, figure]))


def tell_all(column: str, figures: Mapping[str, object]) -> None:
    for row, figure in figures.items():
        tell(column, row, figure)


if __name__ == "__main__":
    main(sys.argv[1:])
