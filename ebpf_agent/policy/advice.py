"""Warnings about a policy that loads, but may not do what its author expects."""

from collections.abc import Iterable, Iterator
from itertools import chain

from ebpf_agent.abi import Action, Op
from ebpf_agent.policy import globs, protection
from ebpf_agent.policy.model import Layer, Policy, Profile, Rule
from ebpf_agent.policy.shadows import Targets, shadowed

Finding = tuple[Rule, str]


def warnings(policy: Policy) -> Iterator[str]:
    findings = chain(_incomplete_host_denials(policy), _shadowed(policy), _overruled(policy))
    for rule, text in sorted(findings, key=lambda finding: finding[0].info.line):
        if (info := rule.info).file == policy.file:
            yield f"{info.file}:{info.line}: warning: {text} (in rule {info.id!r})"


def _incomplete_host_denials(policy: Policy) -> Iterator[Finding]:
    text = (
        "denying a host can't be complete, since an address can be had without DNS; "
        "set default: {connect: deny} and allow the hosts that are needed"
    )
    for layer in policy.layers.values():
        if not any(Op.CONNECT in default.ops and default.refuses for default in layer.defaults):
            yield from ((rule, text) for rule in layer.rules if rule.hosts and rule.refuses)


def _shadowed(policy: Policy) -> Iterator[Finding]:
    for name, layer in policy.layers.items():
        if name not in policy.profiles:
            continue
        # A profile that extends this one may drop the earlier rule, and so reach the later.
        versions = {each.layers[name] for each in policy.profiles.values() if name in each.layers}
        dead = {held: dict(shadowed(_held(layer, held))) for held in versions}
        for rule, earlier in dead[policy.profiles[name].layers[name]].items():
            if all(rule in found for held, found in dead.items() if rule.info.id in held):
                what = "a connection" if Op.LOOKUP in rule.ops else "anything"
                cause = f"{_named(earlier)} first"
                yield rule, f"this can never match {what}, since {cause}; move it up, or remove it"


def _overruled(policy: Policy) -> Iterator[Finding]:
    """Find the allows that are written as if they could undo an extended profile's refusal."""
    refusals: dict[tuple[str, frozenset[str]], _Refusals] = {}

    def overruling(rule: Rule, profile: Profile) -> list[Rule]:
        for key in profile.layers.items():
            if key[0] != rule.info.profile:
                if key not in refusals:
                    refusals[key] = _Refusals(policy.layers[key[0]], key[1], bool(policy.proxies))
                if found := refusals[key].of(rule):
                    return found
        return []

    for name, profile in policy.profiles.items():
        heirs = [each for each in policy.profiles.values() if name in each.layers]
        for rule in policy.layers[name].rules:
            found = overruling(rule, profile) if rule.info.action is Action.ALLOW else []
            if found and all(overruling(rule, heir) for heir in heirs):
                info = found[0].info
                can_drop = info.profile != protection.NAME and not info.id.startswith("default.")
                cause = f"{info.id!r} of {info.profile} refuses it and the strictest verdict wins"
                remedy = "; drop that rule with without" if can_drop else ""
                yield rule, f"this can never allow anything, since {cause}{remedy}"


class _Refusals:
    """What one layer is certain to refuse."""

    def __init__(self, layer: Layer, held: frozenset[str], has_proxies: bool) -> None:
        rules = _held(layer, held)
        self._refusing = Targets(rule for rule in rules if rule.refuses)
        self._defaults = {op: rule for rule in layer.defaults if rule.refuses for op in rule.ops}
        if has_proxies:  # which no default refuses
            self._defaults.pop(Op.CONNECT, None)
        # Where the rules that let something through start, and the directories above those.
        self._lenient: set[tuple[Op, globs.Names]] = set()
        self._above_lenient: set[tuple[Op, globs.Names]] = set()
        for rule in (rule for rule in rules if not rule.refuses):
            for op, start in _starts(rule):
                self._lenient.add((op, start))
                self._above_lenient.update((op, above) for above in _prefixes(start))

    def of(self, rule: Rule) -> list[Rule]:
        """Return what refuses all that a rule of another layer matches, or else nothing."""
        for op, start in _starts(rule):
            if (op, start) in self._above_lenient or any(
                (op, above) in self._lenient for above in _prefixes(start)
            ):
                return []
        found = []
        for op in (op for op in rule.ops if op is not Op.LOOKUP):
            covering = self._refusing.covering(rule, op)
            if not covering and op not in self._defaults:
                return []
            found += covering or [self._defaults[op]]
        return found


def _starts(rule: Rule) -> Iterator[tuple[Op, globs.Names]]:
    """Yield the directories that a rule's targets are in; the root for what may be anywhere."""
    rooted = [glob for glob in rule.paths if glob.base is globs.Base.ROOT]
    starts = {globs.literal_prefix(_in_one_home(glob.parts))[0] for glob in rooted}
    if not rooted or len(rooted) < len(rule.paths) or rule.abstract_names:
        starts = {()}
    return ((op, start) for op in rule.ops for start in starts)


def _in_one_home(parts: globs.Parts) -> globs.Parts:
    """Take all homes for the same, so that what follows `~` can tell two patterns apart."""
    is_home = len(parts) > 1 and parts[0] == b"home" and "**" not in str(parts[1])
    return (b"home", b"~", *parts[2:]) if is_home else parts


def _prefixes(names: globs.Names) -> Iterator[globs.Names]:
    return (names[:length] for length in range(len(names) + 1))


def _held(layer: Layer, ids: frozenset[str]) -> list[Rule]:
    return [rule for rule in layer.rules if rule.info.id in ids]


def _named(rules: Iterable[Rule]) -> str:
    infos = sorted({rule.info for rule in rules}, key=lambda info: info.line)
    first = f"{infos[0].id!r} on line {infos[0].line}"
    return f"{first} comes" if len(infos) == 1 else f"{first} and {len(infos) - 1} more come"
