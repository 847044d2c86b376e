"""Finds the rules that earlier ones leave nothing to match. It may miss one, but is never wrong."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

from ebpf_agent.abi import Action, Callers, Op, RuleFlag
from ebpf_agent.policy import globs
from ebpf_agent.policy.addresses import Network
from ebpf_agent.policy.automaton import Wildcard
from ebpf_agent.policy.inclusion import Atoms, Index, atoms
from ebpf_agent.policy.model import Rule

# A target is a pattern of one of these kinds, a network, or every peer.
Target = tuple[str, Atoms] | Network | None
_Prefix = tuple[int, int, int]  # the IP version, the length and the bits

_ANYWHERE = ord("/"), Wildcard.DIRECTORIES


class Targets:
    """The targets of some rules, for finding those rules that take in another's."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        # By port, where None stands for all.
        self._patterns: dict[tuple[int | None, str], Index[Rule]] = defaultdict(Index)
        self._peers: dict[tuple[int | None, _Prefix | None], list[Rule]] = defaultdict(list)
        for rule in rules:
            self.add(rule)

    def add(self, rule: Rule) -> None:
        for target, port in product(_targets(rule), rule.ports or (None,)):
            if isinstance(target, tuple):
                self._patterns[port, target[0]].add(target[1], rule)
            else:
                prefix = None if target is None else _prefix(target, target.prefixlen)
                self._peers[port, prefix].append(rule)

    def covering(self, rule: Rule, op: Op) -> list[Rule]:
        """Return rules that between them match all that `rule` does of `op`, or else none."""
        found = []
        for target, port in product(_targets(rule), rule.ports or (None,)):
            rivals = (other for each in {port, None} for other in self._including(target, each))
            fitting = [other for other in rivals if _is_as_wide(other, rule, op)]
            if not fitting:
                return []
            found.append(min(fitting, key=lambda other: other.info.line))
        return found

    def _including(self, target: Target, port: int | None) -> Iterator[Rule]:
        yield from self._peers.get((port, None), ())
        if isinstance(target, tuple):
            kind, pattern = target
            yield from self._patterns[port, kind].including(pattern)
            if kind == "workspace":
                yield from self._patterns[port, "path"].including((*_ANYWHERE, *pattern[1:]))
        elif target is not None:
            for length in range(target.prefixlen + 1):
                yield from self._peers.get((port, _prefix(target, length)), ())


def shadowed(rules: Iterable[Rule]) -> Iterator[tuple[Rule, list[Rule]]]:
    """Yield each rule of a layer that is never the first to match, and those that are instead."""
    earlier = Targets()
    for rule in rules:
        coverings = [earlier.covering(rule, op) for op in rule.ops if op is not Op.LOOKUP]
        if all(coverings):
            yield rule, [other for covering in coverings for other in covering]
        else:
            earlier.add(rule)


def _targets(rule: Rule) -> list[Target]:
    targets: list[Target] = [*rule.networks]
    for glob in rule.paths:
        kind = "workspace" if glob.base is globs.Base.WORKSPACE else "path"
        targets.append((kind, atoms(globs.path_pattern(glob.parts))))
    targets += (("abstract", atoms(globs.text_pattern(name))) for name in rule.abstract_names)
    targets += (("host", atoms(globs.text_pattern(name))) for name in rule.hosts)
    return targets if targets or not rule.ports else [None]


def _prefix(network: Network, length: int) -> _Prefix:
    return network.version, length, int(network.network_address) >> network.max_prefixlen - length


def _is_as_wide(earlier: Rule, later: Rule, op: Op) -> bool:
    """Tell whether one rule's conditions, but for its target, hold whenever another's do."""
    allows, other_allows = (rule.info.action is Action.ALLOW for rule in (earlier, later))
    if op not in earlier.ops or earlier.flags & RuleFlag.SPARES_OWN:
        return False
    if earlier.when_marked and not set() < set(later.when_marked) <= set(earlier.when_marked):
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
