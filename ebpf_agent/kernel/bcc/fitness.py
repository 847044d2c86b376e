"""What the bcc sensor needs of a host, and of a policy. Each refusal names its remedy."""

import os
import subprocess
from pathlib import Path

from ebpf_agent.abi import Action, Mode
from ebpf_agent.errors import Error, InputError
from ebpf_agent.kernel import host
from ebpf_agent.kernel.bcc.probes import PYTHON, SYSTEM_CALLS
from ebpf_agent.policy.model import Policy

_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_FIND_BCC = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('bcc'))"


def check_kernel() -> str:
    release, machine = os.uname().release, os.uname().machine
    if host.version() < (5, 3):
        raise Error(f"Linux {release} is too old even for the bcc sensor. Boot 5.3 or later.")
    if machine not in SYSTEM_CALLS:
        raise Error(f"the bcc sensor knows only {' and '.join(SYSTEM_CALLS)}, not {machine}")
    if Path("/proc/self/ns/pid").stat().st_ino != _FIRST_PID_NAMESPACE:
        raise Error("the bcc sensor needs the host's pids. Run it in the host's pid namespace.")
    return f"Linux {release}"


def check_library() -> str:
    if not Path(PYTHON).exists() or subprocess.run([PYTHON, "-I", "-c", _FIND_BCC]).returncode:
        raise Error(
            f"{PYTHON} has no bcc. Install the package python3-bpfcc (Debian, Ubuntu) or "
            "python3-bcc. The bcc on PyPI is another project."
        )
    return f"found by {PYTHON}"


def check_policy(policy: Policy) -> None:
    def refuse(what: str, why: str) -> InputError:
        return InputError(f"{policy.file}: the bcc sensor can't honour {what}, as {why}")

    no_discovery = "it discovers no agents"
    for selector in policy.selectors:
        if not selector.match.needs_registration:
            raise refuse(
                f"the selector {selector.id!r}",
                "it can't hold a new process until that is matched; use `run` or `register`",
            )
    if policy.ungoverned.action in ("govern", "kill"):
        raise refuse(f"the action {policy.ungoverned.action} for ungoverned agents", no_discovery)
    if policy.proxies:
        raise refuse("proxies", "it reads no requests; allow the proxy's address instead")
    for name, profile in policy.profiles.items():
        if profile.mode is Mode.DISABLED:
            continue
        if profile.require_sdk and not policy.has_relay:
            raise refuse(f"require_sdk in {name!r} without a relay", no_discovery)
        reviewing = set()
        for key, held in profile.layers.items():
            layer = policy.layers[key]
            for rule in (rule for rule in layer.rules if rule.info.id in held):
                if rule.hosts:
                    raise rule.info.error("the bcc sensor sees no host names; give addresses")
                if rule.info.action is Action.REVIEW:
                    reviewing.add(key)
        if len(reviewing) > 1:
            raise refuse(
                f"the profile {name!r}",
                f"it has one review a profile, and {' and '.join(sorted(reviewing))} both review",
            )
