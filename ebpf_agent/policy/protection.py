"""The layer that every profile has, which keeps an agent away from the daemon and the kernel."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ebpf_agent.abi import Action, Op
from ebpf_agent.paths import INNER_DIR
from ebpf_agent.policy import globs
from ebpf_agent.policy.model import Layer, Protected, Rule, RuleInfo

NAME = "self-protection"


def layer(protect: Protected) -> Layer:
    memory = [Path("/dev/mem"), Path("/dev/kmem"), Path("/dev/port"), Path("/proc/kcore")]
    controls = [Path("/proc/sysrq-trigger"), Path("/sys/kernel/debug")]
    both = Op.READ, Op.WRITE
    code = _deny("no-daemon-code", "An agent may not change the daemon.", [Op.WRITE], protect.code)
    rules = (
        _deny(
            "no-admin-api",
            "An agent may not administer the daemon.",
            [Op.UNIX_CONNECT],
            [protect.admin_socket, protect.admin_socket.with_name(INNER_DIR.name)],
        ),
        _deny("no-daemon-state", "The daemon's state is not for agents.", both, protect.secret),
        _deny(
            "no-daemon-changes",
            "An agent may not change the daemon or its policy.",
            [Op.WRITE],
            protect.read_only,
        ),
        replace(code, seeks_links=False),
        _deny("no-kernel-memory", "The kernel's memory is not for agents.", both, memory),
        _deny("no-kernel-controls", "An agent may not steer the kernel.", [Op.WRITE], controls),
    )
    defaults = (
        _deny("no-tracing", "An agent may trace only itself and its sub-agents.", [Op.TRACE]),
        _deny("no-signals", "An agent may signal only itself and its sub-agents.", [Op.SIGNAL]),
        _deny("no-mounts", "This mount could take files out of the policy's reach.", [Op.MOUNT]),
        _deny("no-kernel-changes", "An agent may not change the running kernel.", [Op.KERNEL]),
    )
    return Layer(rules, defaults)


def _deny(rule_id: str, reason: str, ops: Iterable[Op], paths: Iterable[Path] = ()) -> Rule:
    trees = (globs.Glob(globs.Base.ROOT, (*globs.split(bytes(path)), "**")) for path in paths)
    info = RuleInfo(rule_id, NAME, Action.DENY, reason, file="built-in", line=0)
    return Rule(info, tuple(ops), paths=tuple(trees))
