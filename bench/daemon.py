"""The daemon under measurement: its policy, its CPU time and its memory."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

RULES_OF_EACH_KIND = 32
QUIET_SECONDS = 0.5


class Daemon:
    def __init__(self, directory: Path, files: str) -> None:
        """Starts it with three profiles, which allow, flag and deny reading `files`."""
        policy = directory / "policy.yaml"
        policy.write_text(json.dumps(_policy(directory, files)))
        # Each wait for the host's disk makes an instruction clock leap, and deadlines with it.
        subprocess.run([sys.executable, "-c", "import ebpf_agent.daemon"], check=True)
        command = ["ebpf-agent", "daemon", f"--policy={policy}", f"--state-dir={directory}/state"]
        process = subprocess.Popen(command, stdout=sys.stderr)
        self._proc = Path(f"/proc/{process.pid}")
        self.clock = ~process.pid << 3 | 2  # as clock_getcpuclockid(3) makes it
        while subprocess.run(["ebpf-agent", "status"], capture_output=True).returncode:
            if process.poll() is not None:
                sys.exit("bench: the daemon did not start")
            self.settle()

    def status(self) -> Any:
        return json.loads(subprocess.check_output(["ebpf-agent", "status", "--json"]))

    def settle(self) -> int:
        """Waits until it has nothing left to do. Returns its CPU time in nanoseconds."""
        used = time.clock_gettime_ns(self.clock)
        while True:
            time.sleep(QUIET_SECONDS)
            before, used = used, time.clock_gettime_ns(self.clock)
            if used - before < QUIET_SECONDS * 1e9 / 10:
                return used

    def megabytes(self, field: str) -> float:
        """VmRSS or VmHWM, less the mappings of BPF maps, which are the kernel's memory."""
        (total,) = re.findall(rf"{field}:\s+(\d+)", (self._proc / "status").read_text())
        maps = re.findall(r"bpf-map\n.*?\nRss:\s+(\d+)", (self._proc / "smaps").read_text(), re.S)
        return (int(total) - sum(map(int, maps))) * 1024 / 1e6

    def reset_peak(self) -> None:
        (self._proc / "clear_refs").write_text("5")


def _policy(directory: Path, files: str) -> dict[str, Any]:
    rules = [
        {"id": f"{kind}-{number}", kind: condition, "action": "deny"}
        for number in range(RULES_OF_EACH_KIND)
        for kind, condition in {
            "file": {"path": f"{directory}/secrets-{number}/**"},
            "exec": {"program": f"{directory}/programs-{number}/**"},
            "connect": {"address": f"127.{number + 1}.0.0/16"},
        }.items()
    ]
    profiles = {"allow": {"rules": rules}}
    for action in ("flag", "deny"):
        last = {"id": "files", "file": {"path": files}, "action": action}
        profiles[action] = {"rules": [*rules, last]}
    return {"version": 1, "profiles": profiles}
