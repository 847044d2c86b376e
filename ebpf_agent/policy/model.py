"""A policy once it is loaded: checked, flattened into layers, and spelled out for this host."""

from pathlib import Path

from msgspec import Struct

from ebpf_agent.abi import Action, Callers, Mode, Op, RuleFlag
from ebpf_agent.errors import InputError
from ebpf_agent.policy.addresses import Network
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.policy.globs import Glob
from ebpf_agent.policy.hosts import Endpoint
from ebpf_agent.policy.identity_schema import RequireSdk, RunBy, Selector, Ungoverned
from ebpf_agent.policy.selection import Criterion

_NO_FLAGS = RuleFlag(0)

FileNumbers = dict[Path, tuple[int, int] | None]  # the device and inode that each path leads to


class RuleInfo(Struct, frozen=True):
    """What to say and do about a verdict. `profile` is the one in which the rule is written."""

    id: str
    profile: str
    action: Action
    reason: str
    file: str
    line: int
    decider: str | None = None
    on_deny: Action = Action.KILL
    mark: str | None = None

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.file}:{self.line}: {cause} (in rule {self.id!r})")


class Rule(Struct, frozen=True):
    """A rule that names no target is its layer's default for its ops."""

    info: RuleInfo
    ops: tuple[Op, ...]
    paths: tuple[Glob, ...] = ()
    abstract_names: tuple[str, ...] = ()
    networks: tuple[Network, ...] = ()
    hosts: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    args: tuple[str, ...] = ()
    callers: Callers = Callers.ALL
    programs: tuple[Glob, ...] = ()
    when_marked: tuple[str, ...] = ()
    flags: RuleFlag = _NO_FLAGS
    seeks_links: bool = True  # if it refuses files, their other hard links are looked for

    @property
    def refuses(self) -> bool:
        return self.info.action >= Action.DENY


class Layer(Struct, frozen=True):
    rules: tuple[Rule, ...]
    defaults: tuple[Rule, ...]


class Profile(Struct, frozen=True):
    mode: Mode
    record: frozenset[Op]
    layers: dict[str, frozenset[str]]  # for each, the ids of the rules that `without` has left
    watches_hosts: bool = False
    run_by: RunBy | None = None
    require_sdk: RequireSdk | None = None


class Policy(Struct, frozen=True):
    file: str | None
    digest: str  # of what the file says; spellings and links also depend on the disk
    profiles: dict[str, Profile]
    layers: dict[str, Layer]
    deciders: dict[str, Decider]
    proxies: tuple[Endpoint, ...]
    links: dict[tuple[int, int], list[bytes]]  # protected names, by device and inode
    selectors: tuple[Selector, ...]
    ungoverned: Ungoverned
    criteria: tuple[Criterion, ...]  # that the kernel tries at each exec
    decider_files: FileNumbers  # as they were before the rules that protect them were spelled

    @property
    def has_relay(self) -> bool:
        return any(getattr(each, "relay", None) for each in self.deciders.values())

    @property
    def pod_selectors(self) -> list[Selector]:
        return [each for each in self.selectors if each.match.needs_pod]

    @property
    def marks(self) -> list[str]:
        rules = (rule for layer in self.layers.values() for rule in layer.rules)
        return sorted({rule.info.mark for rule in rules if rule.info.mark})


class Protected(Struct, frozen=True):
    """The daemon's own files. Each path is literal, and covers all that is beneath it."""

    secret: tuple[Path, ...] = (Path("/var/lib/ebpf-agent"), Path("/sys/fs/bpf/ebpf-agent"))
    read_only: tuple[Path, ...] = (Path("/run/ebpf-agent"), Path("/etc/ebpf-agent"))
    admin_socket: Path = Path("/run/ebpf-agent/api.sock")
    code: tuple[Path, ...] = ()  # read-only too, but too big to search for hard links at each load
