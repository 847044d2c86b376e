"""The daemon under measurement: its policy, its CPU time and its memory."""

import ctypes
import errno
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from bench.probe import DIRECTORY, Probe
from ebpf_agent import abi
from ebpf_agent.audit.recorder import LINGER
from tests.kernel import harness

FILES = f"{DIRECTORY}/workspace/project/src/components"
RULES = 32
QUIET_SECONDS = 0.06  # longer than the recorder's pause between batches
CGROUPS = Path("/sys/fs/cgroup")


class Watcher:
    """A process that does work for what the probe does."""

    process: subprocess.Popen[bytes]

    @property
    def clock(self) -> int:
        return ~self.process.pid << 3 | 2  # as clock_getcpuclockid(3) makes it

    def settle(self, *, lingering: bool = False) -> int:
        """Waits until it has nothing left to do. Returns the reading of its clock."""
        time.sleep(LINGER + QUIET_SECONDS if lingering else 0)
        used = time.clock_gettime_ns(self.clock)
        while True:
            time.sleep(QUIET_SECONDS)
            before, used = used, time.clock_gettime_ns(self.clock)
            if used - before < QUIET_SECONDS * 1e9 / 10:
                return used


class Daemon(harness.Daemon, Watcher):
    def __init__(self) -> None:
        DIRECTORY.mkdir(exist_ok=True)
        super().__init__(DIRECTORY)
        self.cgroup = CGROUPS / "bench"
        (CGROUPS / "cgroup.subtree_control").write_text("+memory")
        self.cgroup.mkdir(exist_ok=True)
        # Each wait for the host's disk makes an instruction clock leap, and deadlines with it.
        subprocess.run([sys.executable, "-c", "import ebpf_agent.daemon"], check=True)

    def start(self) -> None:
        self.launch()
        while not self._answers():
            time.sleep(0.5)

    def launch(self) -> None:
        """In a cgroup of its own, to which the kernel charges the maps."""
        script = f'echo $$ > {self.cgroup}/cgroup.procs; exec ebpf-agent daemon "$@" >&2'
        options = ["--policy", self.policy_file, "--state-dir", self.state_dir, "--log-max-size=0"]
        self.process = subprocess.Popen(["sh", "-c", script, "sh", *options])
        self._proc = Path(f"/proc/{self.process.pid}")

    def set_rules(self, count: int = RULES, *more: object) -> None:
        self.load(policy(count, *more))

    def confirm_enforcement(self) -> None:
        """A sensor that does nothing would measure very well."""
        with Probe("deny") as agent:
            agent.start("open", str(harness.make(f"{FILES}/canary")))
            if agent.result().error != errno.EACCES:
                sys.exit("bench: a denied open went ahead")

    def cpu_time(self) -> int:
        """In nanoseconds, with that of the children that it has waited for."""
        children = (self._proc / "stat").read_text().rpartition(")")[2].split()[13:15]
        ticks = sum(map(int, children))
        return time.clock_gettime_ns(self.clock) + ticks * 10**9 // os.sysconf("SC_CLK_TCK")

    def idle_percent(self, seconds: float = 60) -> float:
        before = self.settle()
        time.sleep(seconds)
        return (time.clock_gettime_ns(self.clock) - before) / seconds / 1e7

    def megabytes(self, field: str = "VmRSS") -> float:
        """VmRSS or VmHWM, less the mappings of BPF maps, which are the kernel's memory."""
        (total,) = re.findall(rf"{field}:\s+(\d+)", (self._proc / "status").read_text())
        maps = re.findall(r"bpf-map\n.*?\nRss:\s+(\d+)", (self._proc / "smaps").read_text(), re.S)
        return (int(total) - sum(map(int, maps))) * 1024 / 1e6

    def reset_peak(self) -> None:
        (self._proc / "clear_refs").write_text("5")

    def map_megabytes(self) -> float:
        """Before 6.4, the kernel does not say."""
        sizes = {}
        for path in (self._proc / "fdinfo").iterdir():
            with suppress(FileNotFoundError):
                if found := re.search(r"memlock:\s+(\d+)\nmap_id:\s+(\d+)", path.read_text()):
                    sizes[found[2]] = int(found[1])
        return (sum(sizes.values()) + ctypes.sizeof(abi.Tables)) / 1e6

    def kernel_megabytes(self) -> float:
        """Its maps and programs: all that it is charged for, less what any process has."""
        lines = (self.cgroup / "memory.stat").read_text().splitlines()
        charged = {name: int(size) for name, size in map(str.split, lines)}
        ordinary = ("slab_reclaimable", "pagetables", "kernel_stack")
        return (charged["kernel"] - sum(charged[name] for name in ordinary)) / 1e6


def policy(count: int, *more: object) -> str:
    """`count` rules each for files, programs and addresses, and one for each further feature.
    None matches, but in `flag` and `deny`, which say so of FILES."""
    rules = [
        {"id": f"{kind}-{number}", kind: condition, "action": "deny"}
        for number in range(count)
        for kind, condition in {
            "file": {"path": f"{DIRECTORY}/secrets-{number}/**"},
            "exec": {"program": f"{DIRECTORY}/programs-{number}/**"},
            "connect": {"address": f"127.{number // 200 + 1}.{number % 200}.0/24"},
        }.items()
    ]
    features = [
        {"file": {"path": "${workspace}/data/**/*.csv"}, "action": "allow", "mark": "data"},
        {"file": {"path": "/srv/**", "access": "write"}, "when_marked": "data", "action": "deny"},
        {"exec": {"program": "**/git", "args": ["push"]}, "action": "ask", "decider": "human"},
    ]
    rules += [{"id": f"feature-{number}", **rule} for number, rule in enumerate(features)]
    rules += more
    # Either of these has every connection's packets read.
    watching = [
        {"id": "host", "connect": {"host": "*.example.com"}, "action": "flag"},
        {"id": "marked", "connect": {"port": 25}, "when_marked": "data", "action": "deny"},
    ]
    profiles = {
        "allow": {"rules": rules},
        "strict": {"extends": ["allow", "baseline"], "rules": watching},
    }
    for action in "flag", "deny":
        last = {"id": action, "file": {"path": f"{FILES}/**"}, "action": action}
        profiles[action] = {"extends": "allow", "rules": [last]}
    profiles["deny"]["record"] = ["exec", "read", "write", "connect"]  # for `policy learn`
    selector = {"id": "bot", "profile": "allow", "match": {"program": f"{DIRECTORY}/bot"}}
    return json.dumps({"version": 1, "profiles": profiles, "agents": [selector]})
