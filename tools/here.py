"""Runs a command as a guest would, but on this machine's own kernel. Only for a throwaway VM."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tools import apt, vm
from tools.kernels import BUSYBOX
from tools.steps import ROOT, DevError, once

# vagrant/provision.sh writes the machine's ID here, so a copy marks no other machine.
MARK = Path("/etc/ebpf-agent-throwaway")
MACHINE_ID = Path("/etc/machine-id")


def check_throwaway() -> None:
    try:
        marked = MARK.stat().st_uid == 0 and MARK.read_text() == MACHINE_ID.read_text() != ""
    except OSError:
        marked = False
    if not marked:
        raise DevError(
            "--here loads BPF programs into this machine's kernel, and nothing has marked it as "
            "throwaway. Leave the option out, or use a machine from docs/vagrant.md"
        )


@dataclass(frozen=True)
class Here:
    env: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"this machine's Linux {os.uname().release}, BPF LSM {'on' if self.lsm else 'off'}"

    @property
    def lsm(self) -> bool:
        return "bpf" in Path("/sys/kernel/security/lsm").read_text().split(",")

    def run(self, command: Sequence[str], *, timeout: float) -> int:
        check_throwaway()
        once(BUSYBOX / "busybox.stamp", (), lambda: apt.unpack("busybox-static", BUSYBOX))
        with tempfile.TemporaryDirectory() as directory:
            scratch = Path(directory)
            shutil.copy(BUSYBOX / "bin/busybox", scratch)
            shutil.copy(ROOT / "tools/guest-init.sh", scratch / "init")
            (scratch / "shares").write_text(vm.share_table(vm.shares(Path("/usr/lib/modules"))))
            (scratch / "command").write_text(vm.script(command, self.env))
            # No PID namespace: the tests compare their pids with the kernel's.
            unshare = ["unshare", "--mount", "--net", "--uts", "--ipc"]
            launch = [*apt.as_root(), *unshare, "./busybox", "sh", "init", "here"]
            with subprocess.Popen(launch, cwd=scratch, stdin=subprocess.DEVNULL) as process:
                try:
                    return process.wait(timeout)
                except subprocess.TimeoutExpired:
                    raise DevError(f"it did not finish within {timeout:.0f} s ({self})") from None
                finally:
                    if process.poll() is None:  # sudo takes signals only from root
                        subprocess.run([*apt.as_root(), "kill", str(process.pid)])
