"""The layer that every profile has, which keeps an agent away from the daemon and the kernel."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ebpf_agent.abi import Action, Op, RuleFlag
from ebpf_agent.paths import INNER_DIR
from ebpf_agent.policy import globs
from ebpf_agent.policy.model import Layer, Protected, Rule, RuleInfo

NAME = "self-protection"


def _deny(rule_id: str, reason: str, ops: Iterable[Op], paths: Iterable[Path] = ()) -> Rule:
    trees = (globs.Glob(globs.Base.ROOT, (*globs.split(bytes(path)), "**")) for path in paths)
    info = RuleInfo(rule_id, NAME, Action.DENY, reason, file="built-in", line=0)
    return Rule(info, tuple(ops), paths=tuple(trees))


def _in_run(*patterns: str) -> tuple[globs.Glob, ...]:
    """Both directories are named, since a container's /var/run need not be a link."""
    return tuple(globs.parse(f"{run}/{each}") for run in ("/run", "/var/run") for each in patterns)


# Only for profiles that watch hosts: every name must come by DNS, or from a file that we trust.
_NAME_GUARDS = (
    replace(
        _deny("no-resolver-sockets", "Names must be looked up by DNS.", [Op.UNIX_CONNECT]),
        paths=_in_run("nscd/socket", "systemd/resolve/io.systemd.Resolve*", "avahi-daemon/socket"),
        flags=RuleFlag.UNRECORDED,
    ),
    replace(
        _deny("no-resolver-bus", "The system bus can look up names unseen.", [Op.UNIX_CONNECT]),
        paths=_in_run("dbus/system_bus_socket"),
    ),
    _deny(
        "no-resolver-changes",
        "An agent may not choose what a host name means.",
        [Op.WRITE],
        [Path("/etc/resolv.conf"), Path("/etc/hosts")],
    ),
)
NAME_GUARDS = frozenset(rule.info.id for rule in _NAME_GUARDS)


def _patterns(*texts: str) -> tuple[globs.Glob, ...]:
    return tuple(map(globs.parse, texts))


def layer(protect: Protected) -> Layer:
    memory = [Path("/dev/mem"), Path("/dev/kmem"), Path("/dev/port"), Path("/proc/kcore")]
    controls = [Path("/proc/sysrq-trigger"), Path("/sys/kernel/debug"), Path("/sys/kernel/tracing")]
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
        replace(
            _deny("no-daemon-volumes", "The volumes of the daemon's pod are not for agents.", both),
            paths=_patterns("/var/lib/kubelet/pods/*/volumes/*/ebpf-agent-*/**"),
            seeks_links=False,
        ),
        replace(code, seeks_links=False),
        _deny("no-kernel-memory", "The kernel's memory is not for agents.", both, memory),
        _deny("no-kernel-controls", "An agent may not steer the kernel.", [Op.WRITE], controls),
        replace(
            _deny("no-raw-disks", "A disk's controller gives the files on it.", both),
            paths=_patterns("/dev/sg?*", "/dev/nvme?*", "/dev/ng?n*", "/dev/bsg/*"),
        ),
        replace(
            _deny("no-cgroup-signals", "This would reach processes outside the agent.", [Op.WRITE]),
            paths=_patterns("/sys/fs/cgroup/**/cgroup.kill", "/sys/fs/cgroup/**/cgroup.freeze"),
        ),
        *_NAME_GUARDS,
    )
    defaults = (
        _deny("no-tracing", "An agent may trace only itself and its sub-agents.", [Op.TRACE]),
        _deny("no-signals", "An agent may signal only itself and its sub-agents.", [Op.SIGNAL]),
        _deny("no-mounts", "This mount could take files out of the policy's reach.", [Op.MOUNT]),
        _deny("no-kernel-changes", "An agent may not change the running kernel.", [Op.KERNEL]),
    )
    return Layer(rules, defaults)
