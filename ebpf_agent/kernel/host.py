"""What this host offers, and which sensor works on it. Each failure names its remedy."""

import os
import re
from pathlib import Path

from ebpf_agent import abi
from ebpf_agent.errors import Error
from ebpf_agent.kernel import libbpf

SENSORS = ("lsm", "fmod_ret")

_CAPABILITIES = {"CAP_KILL": 5, "CAP_SYS_PTRACE": 19, "CAP_SYS_ADMIN": 21}
_PREEMPT_VOLUNTARY = 1
_ENABLE_LSM = "add bpf to the lsm= list on the kernel's command line"
_OR_BCC = "Or accept verdicts after the fact, with `--sensor bcc`."


def check_privileges() -> str:
    status = Path("/proc/self/status").read_text(errors="replace")
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    missing = [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]
    if os.geteuid() or missing:
        lacking = "it is not root" if os.geteuid() else f"it lacks {', '.join(missing)}"
        raise Error(f"this needs root's privileges, and {lacking}. Run it with sudo.")
    return "root"


def check_library() -> str:
    libbpf.library()
    return "libbpf.so.1"


def check_kernel() -> str:
    release = os.uname().release
    if version() < (6, 1):
        raise Error(f"Linux {release} is too old. Boot 6.1 or later. {_OR_BCC}")
    if not Path("/sys/kernel/btf/vmlinux").exists():
        raise Error(
            "the kernel has no BTF at /sys/kernel/btf/vmlinux. "
            f"Mount sysfs, or boot a kernel built with CONFIG_DEBUG_INFO_BTF. {_OR_BCC}"
        )
    return f"Linux {release}, with BTF"


def survey(wanted: str = "auto") -> tuple[str, abi.Host]:
    """The first sensor whose canary is refused, and what it needs to know of the kernel."""
    failures = []
    for sensor in SENSORS if wanted == "auto" else (wanted,):
        try:
            return sensor, _try(sensor)
        except (Error, OSError) as error:
            failures.append(f"{sensor}: {error}")
    raise Error(
        f"no sensor works here ({'; '.join(failures)}). To mend that, {_ENABLE_LSM}. {_OR_BCC}"
    )


def is_preemptible(host: abi.Host) -> bool:
    """Whether a task may lose its CPU in the middle of a hook."""
    if host.preempt_mode >= 0:
        return bool(host.preempt_mode > _PREEMPT_VOLUNTARY)
    build = os.uname().version.split()
    if "PREEMPT_DYNAMIC" in build:  # The mode is hidden, so only the command line can clear it.
        return not re.search(r"\bpreempt=(none|voluntary)\b", Path("/proc/cmdline").read_text())
    return any(word.startswith("PREEMPT") for word in build)


def check_preemption(sensor: str, host: abi.Host) -> str:
    """A preempted task makes the kernel skip an fmod_ret program for others on its CPU. Before
    6.2 it also hides their task storage. Either would let an agent through."""
    if not is_preemptible(host):
        return "hooks are not preempted"
    if sensor == "lsm" and version() >= (6, 2):
        return "hooks may be preempted, which this sensor withstands"
    other = _ENABLE_LSM if version() >= (6, 2) else "use the BPF LSM on Linux 6.2 or later"
    raise Error(
        f"under full preemption the {sensor} sensor could let a denied operation through. "
        f"Boot with preempt=voluntary, or {other}."
    )


def _try(sensor: str) -> abi.Host:
    host = abi.Host()
    with libbpf.Object("survey") as programs:
        for other in set(SENSORS) - {sensor}:
            programs.leave_out(other)
        programs.load()
        programs.programs["survey"].run(host)
        with programs.programs[sensor].attach():
            try:
                os.getpgid(os.getpid())
            except PermissionError:
                return host
    raise Error("it attaches but never runs")


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
