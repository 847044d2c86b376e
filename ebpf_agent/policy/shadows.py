"""Finds the rules that earlier ones leave nothing to match. It may miss one, but is never wrong."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ebpf_agent.abi import Action, Callers, Op, RuleFlag
from ebpf_agent.policy import globs
from ebpf_agent.policy.addresses import Network
from ebpf_agent.policy.inclusion import Atoms, Index, atoms
from ebpf_agent.policy.model import Rule

# A target is a pattern of one of these kinds, a network, or every peer.
Target = tuple[str, Atoms] | Network | None


class Targets:
    """The targets of some rules, for finding those rules that take in another's."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._patterns: defaultdict[str, Index[Rule]] = defaultdict(Index)
        self._networks: defaultdict[tuple[int, int, int], list[Rule]] = defaultdict(list)
        self._on_every_peer: defaultdict[int, list[Rule]] = defaultdict(list)  # by port
        for rule in rules:
            self.add(rule)

    def add(self, rule: Rule) -> None:
        for target in _targets(rule):
            if target is None:
                for port in rule.ports:
                    self._on_every_peer[port].append(rule)
            elif isinstance(target, tuple):
                self._patterns[target[0]].add(target[1], rule)
            else:
                self._networks[_prefix(target, target.prefixlen)].append(rule)

    def covering(self, rule: Rule, op: Op) -> list[Rule]:
        """Return rules that between them match all that `rule` does of `op`, or else none."""
        found = []
        for target in _targets(rule):
            rivals = [other for other in self._including(target) if _is_as_wide(other, rule, op)]
            for port in rule.ports or (None,):
                fitting = [other for other in rivals if not other.ports or port in other.ports]
                if port is not None and op in (Op.CONNECT, Op.LISTEN):
                    on_port = self._on_every_peer.get(port, ())
                    fitting += (other for other in on_port if _is_as_wide(other, rule, op))
                if not fitting:
                    return []
                found.append(min(fitting, key=lambda other: other.info.line))
        return found

    def _including(self, target: Target) -> Iterator[Rule]:
        if isinstance(target, tuple):
            kind, pattern = target
            yield from self._patterns[kind].including(pattern)
            if kind == "workspace":  # which may be anywhere
                yield from self._patterns["path"].including((*_ANYWHERE, *pattern[1:]))
        elif target is not None:
            for length in range(target.prefixlen + 1):
                yield from self._networks.get(_prefix(target, length), ())


_ANYWHERE = atoms(globs.path_pattern(("**", b"x")))[:2]


def shadowed(rules: Iterable[Rule]) -> Iterator[tuple[Rule, list[Rule]]]:
    """Yield each rule of a layer that is never the first to match, and those that are instead."""
    earlier = Targets()
    for rule in rules:
        coverings = [earlier.covering(rule, op) for op in rule.ops if op is not Op.LOOKUP]
        if all(coverings):
            yield rule, [other for covering in coverings for other in covering]
        earlier.add(rule)


def _targets(rule: Rule) -> list[Target]:
    targets: list[Target] = [*rule.networks]
    for glob in rule.paths:
        kind = "workspace" if glob.base is globs.Base.WORKSPACE else "path"
        targets.append((kind, atoms(globs.path_pattern(glob.parts))))
    targets += (("abstract", atoms(globs.text_pattern(name))) for name in rule.abstract_names)
    targets += (("host", atoms(globs.text_pattern(name))) for name in rule.hosts)
    return targets or [None]


def _prefix(network: Network, length: int) -> tuple[int, int, int]:
    return network.version, length, int(network.network_address) >> network.max_prefixlen - length


def _is_as_wide(earlier: Rule, later: Rule, op: Op) -> bool:
    """Tell whether one rule's conditions, but for its target, hold whenever another's do."""
    allows, other_allows = (rule.info.action is Action.ALLOW for rule in (earlier, later))
    if op not in earlier.ops or earlier.flags & RuleFlag.SPARES_OWN:
        return False
    if op is Op.EXEC and allows and not other_allows:
        return False  # only the restrictive rule sees the invoked path
    same_callers = (earlier.callers, earlier.programs, allows) == (
        later.callers,
        later.programs,
        other_allows,
    )
    remaining = iter(later.args)
    return (earlier.callers is Callers.ALL or same_callers) and all(
        glob in remaining for glob in earlier.args
    )
