"""Judges one operation by walking the compiled tables, as the kernel does."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.abi import Action, Automaton, Callers, Mode, Op
from ebpf_agent.errors import InputError
from ebpf_agent.policy import addresses, globs, hosts
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.fields import suggest
from ebpf_agent.policy.model import RuleInfo

_OPS = {
    op.name.lower(): op for op in (Op.EXEC, Op.READ, Op.WRITE, Op.CONNECT, Op.LISTEN, Op.LOOKUP)
}
_UNIX_OPS = {Op.CONNECT: Op.UNIX_CONNECT, Op.LISTEN: Op.UNIX_LISTEN}
_UNKNOWN_ADDRESS = b"\4"  # only a rule on every IPv4 address matches it

AnyPath = str | os.PathLike[str]


class Verdict(Struct, frozen=True):
    action: Action
    rule: RuleInfo | None  # None where nothing matched and the default is to allow
    enforced: bool
    marks: tuple[str, ...] = ()  # those that it sets if it goes ahead

    @property
    def refused(self) -> bool:
        return self.enforced and self.action >= Action.DENY


class _Match(NamedTuple):
    op: Op
    rules: set[int]
    is_proxy: bool = False


def check(
    compiled: Compiled,
    profile: str,
    op: str,
    target: str,
    args: Sequence[str] = (),
    *,
    program: AnyPath | None = None,
    workspace: AnyPath | None = None,
    invoked: AnyPath | None = None,
    host: str | None = None,
    marks: Iterable[str] = (),
) -> Verdict:
    """Judge an operation on a real path, "@name", "address:port", "host:port" or a host to look up.

    `args` leave out the program's own name. `program` is the caller, and is taken to be one that
    the kernel trusts. `invoked` is a second name of the target, which only restrictive rules see.
    `host` is the name by which a connect's address is known. `marks` are the agent's.
    """
    if profile not in compiled.profiles:
        raise InputError(f"unknown profile {profile!r}; {suggest(profile, compiled.profiles)}")
    if op not in _OPS:
        raise InputError(f"unknown operation {op!r}; {suggest(op, _OPS)}")
    kind, candidates, is_proxy = _match_target(compiled, _OPS[op], target, workspace, host)
    second = _match_path(compiled, invoked, workspace) if invoked else set()
    restrictive = {rule for rule in second if compiled.entries[rule].action != Action.ALLOW}
    listed = _walk(compiled, Automaton.CALLER, globs.subject(_names(program))) if program else set()
    progress = _match_args(compiled, args)
    marked = sum({compiled.marks.get(name, 0) for name in marks})

    def holds(rule: abi.Rule) -> bool:
        return bool(
            rule.ops >> kind & 1
            and (not rule.when_marked or rule.when_marked & marked)
            and progress[rule.condition] >= rule.args
            and rule.callers != (Callers.UNLISTED if rule.condition in listed else Callers.LISTED)
        )

    def decide(rules: set[int]) -> Verdict:
        matches = (number for number in rules if holds(compiled.entries[number]))
        return _decide(compiled, compiled.profiles[profile], kind, matches, is_proxy)

    # Apart, since a flag on the invoked path must not hide a denial of the real one.
    return max(decide(candidates), decide(candidates | restrictive), key=lambda each: each.action)


def _decide(
    compiled: Compiled, profile: abi.Profile, op: Op, matches: Iterable[int], is_proxy: bool
) -> Verdict:
    if profile.mode == Mode.DISABLED:
        return Verdict(Action.ALLOW, None, enforced=False)
    # A declared proxy is judged by where its requests go, so no default keeps an agent from it.
    firsts = [abi.NO_RULE if is_proxy else defaults[op] for defaults in profile.defaults]
    for number in matches:
        if layer := profile.layer_of[number]:
            firsts[layer - 1] = min(firsts[layer - 1], number)
    rules = [compiled.rules[number] for number in firsts if number != abi.NO_RULE]
    if op is Op.LOOKUP:  # the connect that follows asks and marks
        rules = [replace(rule, mark=None) for rule in rules if rule.action is not Action.ASK]
    rule = max(rules, key=lambda info: info.action, default=None)
    action = rule.action if rule else Action.ALLOW
    marks = tuple(each.mark for each in rules if each.mark and action < Action.DENY)
    return Verdict(action, rule, profile.mode == Mode.ENFORCE, marks)


def _match_target(
    compiled: Compiled, op: Op, target: str, workspace: AnyPath | None, host: str | None
) -> _Match:
    if op is Op.LOOKUP:
        name = hosts.subject(target)
        is_proxy = bool(_walk(compiled, Automaton.PROXY_NAME, name))
        return _Match(op, _walk(compiled, Automaton.LOOKUP, name), is_proxy)
    if op not in _UNIX_OPS or target.startswith("/"):
        return _Match(_UNIX_OPS.get(op, op), _match_path(compiled, target, workspace))
    if target.startswith("@"):
        name = os.fsencode(target).replace(b"\0", b"@")
        return _Match(_UNIX_OPS[op], _walk(compiled, Automaton.ANCHORED, name + b"\0"))
    try:
        if op is Op.CONNECT:
            return _match_connect(compiled, hosts.parse_endpoint(target), host)
        network, port = addresses.parse_endpoint(target)
    except ValueError as error:
        peer = "HOST" if op is Op.CONNECT else "ADDRESS"
        raise InputError(f"{error}; give {peer}:PORT, a socket's full path, or @name") from None
    return _Match(op, _match_address(compiled, port.to_bytes(2), addresses.subject(network)))


def _match_connect(compiled: Compiled, endpoint: hosts.Endpoint, host: str | None) -> _Match:
    peer, port = endpoint.peer, endpoint.port.to_bytes(2)
    if isinstance(peer, str):
        address, host = _UNKNOWN_ADDRESS, peer
    else:
        address = hosts.subject(peer)
    rules = _match_address(compiled, port, address)
    proxies = _walk(compiled, Automaton.PROXY, port + address)
    if host:
        name = hosts.subject(host)
        rules |= _walk(compiled, Automaton.HOST, name)
        rules |= _walk(compiled, Automaton.HOST_PORT, port + name)
        proxies |= _walk(compiled, Automaton.PROXY, port + name)
    return _Match(Op.CONNECT, rules, bool(proxies))


def _match_address(compiled: Compiled, port: bytes, address: bytes) -> set[int]:
    by_port = _walk(compiled, Automaton.PORT, port + address)
    return by_port | _walk(compiled, Automaton.ADDRESS, address)


def _match_path(compiled: Compiled, path: AnyPath, workspace: AnyPath | None) -> set[int]:
    names = _names(path)
    rules = _walk(compiled, Automaton.ANCHORED, globs.subject(names))
    rules |= _walk(compiled, Automaton.FLOATING, globs.subject(names))
    if workspace and names[: len(root := _names(workspace))] == root:
        rules |= _walk(compiled, Automaton.WORKSPACE, globs.subject(names[len(root) :]))
    return rules


def _match_args(compiled: Compiled, args: Sequence[str]) -> Counter[int]:
    """Count, for each condition, its globs that were matched in order."""
    progress: Counter[int] = Counter()
    for argument in args:
        items = _walk(compiled, Automaton.ARGUMENT, os.fsencode(argument) + b"\0")
        progress.update([item >> 8 for item in items if progress[item >> 8] == item & 0xFF])
    return progress


def _walk(compiled: Compiled, automaton: Automaton, subject: bytes) -> set[int]:
    return compiled.cells.walk(compiled.starts[automaton], subject)[1]


def _names(path: AnyPath) -> globs.Names:
    return globs.split(os.fsencode(path))
