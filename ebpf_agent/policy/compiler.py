"""Compiles a loaded policy into the tables of bpf/abi.h."""

import ctypes
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.abi import Action, Automaton, Feature, Op
from ebpf_agent.errors import InputError
from ebpf_agent.policy import addresses, globs, hosts, selection
from ebpf_agent.policy.automaton import MAX_STATES, Pattern, TooComplexError, Trie
from ebpf_agent.policy.cells import Cells
from ebpf_agent.policy.model import Policy, Profile, Rule, RuleInfo

__all__ = ["Compiled", "RuleInfo", "compile_policy", "first_mark_bits", "mark_names"]

_PATH_AUTOMATA = Automaton.ANCHORED, Automaton.FLOATING, Automaton.WORKSPACE


class Compiled(Struct, frozen=True):
    rules: list[RuleInfo]  # by rule number, as is `entries`
    entries: list[abi.Rule]
    profiles: dict[str, abi.Profile]
    numbers: dict[str, int]
    marks: dict[str, int]  # the bit of each
    starts: list[int]
    workspace_rules: int
    selectors: list[abi.Selector]
    selects_pods: bool
    cells: Cells

    def write(self, tables: abi.Tables) -> None:
        """Fill zeroed tables, except for their generation."""
        tables.starts[:] = self.starts
        tables.workspace_rules = self.workspace_rules
        tables.features = Feature.MARKS if self.marks else 0
        tables.features |= Feature.SELECTORS if self.selectors else 0
        tables.features |= Feature.PODS if self.selects_pods else 0
        tables.selectors[: len(self.selectors)] = self.selectors
        tables.rules[: len(self.entries)] = self.entries
        for name, profile in self.profiles.items():
            tables.profiles[self.numbers[name]] = profile
        cells = self.cells.array.tobytes()
        ctypes.memmove(tables.cells, cells, len(cells))


def compile_policy(
    policy: Policy, numbers: Mapping[str, int], marks: Mapping[str, int] | None = None
) -> Compiled:
    """`numbers` gives each profile's index in the tables, and `marks` each mark's bit.

    A limit passed is an InputError.
    """
    if marks is None:
        marks = first_mark_bits(policy)
    book = _Rulebook(policy)
    profiles = {name: book.profile(profile) for name, profile in policy.profiles.items()}
    entries = list(_entries(book.rules, marks))
    tries = [Trie() for _ in range(Automaton.SELECTOR)]
    cells = Cells()
    try:
        for number, (rule, entry) in enumerate(zip(book.rules, entries, strict=True)):
            for automaton, pattern, value in _patterns(rule, number, entry.condition):
                tries[automaton].add(pattern, value, number)
        for automaton, subject in _proxy_subjects(policy.proxies):
            tries[automaton].add([subject], value=1, rule=0)
        in_workspace = set().union(*tries[Automaton.WORKSPACE].emits.values())
        workspace_rules = cells.add_list(in_workspace) if in_workspace else 0
        starts = [
            cells.add_automaton(trie, pending=automaton in _PATH_AUTOMATA)
            for automaton, trie in enumerate(tries)
        ]
    except TooComplexError as error:
        # A built-in rule may share the blame, but the reader can't mend it.
        suspects = (book.rules[number].info for number in error.rules)
        raise max(suspects, key=lambda info: info.file == policy.file).error(
            f"the patterns are too complex for the limit of {MAX_STATES} automaton states and "
            f"{abi.MAX_CELLS} cells; use fewer patterns, or fewer wildcards after a * or **"
        ) from None
    starts.append(_add_criteria(cells, policy))
    infos = [rule.info for rule in book.rules]
    selectors = [_selector(each, numbers) for each in policy.criteria]
    return Compiled(
        infos,
        entries,
        profiles,
        dict(numbers),
        dict(marks),
        starts,
        workspace_rules,
        selectors,
        bool(policy.pod_selectors),
        cells,
    )


def first_mark_bits(policy: Policy) -> dict[str, int]:
    return {name: 1 << index for index, name in enumerate(policy.marks)}


def mark_names(marks: Mapping[str, int], bits: int) -> list[str]:
    return sorted(name for name, bit in marks.items() if bits & bit)


def _add_criteria(cells: Cells, policy: Policy) -> int:
    try:
        selection.add_patterns(trie := Trie(), policy.criteria)
        return cells.add_automaton(trie, pending=False)
    except TooComplexError:
        raise InputError(
            f"{policy.file}: the selectors' patterns are too complex for the limit of {MAX_STATES} "
            "automaton states; use fewer wildcards after a * or **"
        ) from None


def _selector(criterion: selection.Criterion, numbers: Mapping[str, int]) -> abi.Selector:
    entry = abi.Selector(role=criterion.role, needs=criterion.needs)
    if assignment := criterion.assignment:
        entry.print, entry.profile = assignment.print, numbers[assignment.profile]
    return entry


class _Rulebook:
    """Numbers each rule once, however many profiles hold it."""

    def __init__(self, policy: Policy) -> None:
        self.rules: list[Rule] = []
        self._numbers: dict[RuleInfo, int] = {}
        self._layers = policy.layers
        for layer in policy.layers.values():
            for rule in (*layer.rules, *layer.defaults):
                self._number(rule)

    def profile(self, profile: Profile) -> abi.Profile:
        entry = abi.Profile(profile.mode, len(profile.layers), _bits(profile.record))
        entry.watches_hosts = profile.watches_hosts
        for defaults in entry.defaults:
            defaults[:] = [abi.NO_RULE] * abi.MAX_OPS
        for index, (name, held) in enumerate(profile.layers.items()):
            layer = self._layers[name]
            rules = [rule for rule in layer.rules if rule.info.id in held]
            defaults = [*layer.defaults, *_raw_socket_default([*layer.defaults, *rules])]
            for rule in (*rules, *defaults):
                entry.layer_of[self._number(rule)] = index + 1
            for rule in defaults:
                for op in rule.ops:
                    entry.defaults[index][op] = self._number(rule)
        return entry

    def _number(self, rule: Rule) -> int:
        number = self._numbers.setdefault(rule.info, len(self.rules))
        if number == abi.NO_RULE:
            raise rule.info.error(f"over the limit of {abi.NO_RULE} rules and defaults")
        if number == len(self.rules):
            self.rules.append(rule)
        return number


def _raw_socket_default(rules: Iterable[Rule]) -> Iterator[Rule]:
    """A raw socket can reach any peer unseen, so it gets the layer's strictest verdict on one."""
    infos = (rule.info for rule in rules if Op.CONNECT in rule.ops)
    strictest = max(infos, key=lambda info: info.action, default=None)
    if strictest and strictest.action is not Action.ALLOW:
        info = replace(
            strictest,
            id="default.raw-socket",
            action=Action.DENY if strictest.decider else strictest.action,
            reason=f"This kind of socket could send to peers unseen by the rule {strictest.id}.",
            decider=None,
            mark=None,
        )
        yield Rule(info, (Op.RAW_SOCKET,))


def _entries(rules: Iterable[Rule], marks: Mapping[str, int]) -> Iterator[abi.Rule]:
    conditions = 0
    for rule in rules:
        conditional = bool(rule.programs or rule.args)
        conditions += conditional
        if conditions == abi.MAX_CONDITIONS:
            raise rule.info.error(
                f"over the limit of {conditions - 1} rules with args, by_program or except_program"
            )
        condition = conditions if conditional else 0
        yield abi.Rule(
            ops=_bits(rule.ops),
            condition=condition,
            action=rule.info.action,
            callers=rule.callers,
            args=len(rule.args),
            flags=rule.flags,
            mark=marks[rule.info.mark] if rule.info.mark else 0,
            when_marked=sum({marks[name] for name in rule.when_marked}),
        )


def _patterns(rule: Rule, number: int, condition: int) -> Iterator[tuple[Automaton, Pattern, int]]:
    for glob in rule.paths:
        if glob.base is globs.Base.WORKSPACE:
            automaton = Automaton.WORKSPACE
        else:
            automaton = Automaton.FLOATING if glob.floating else Automaton.ANCHORED
        yield automaton, globs.path_pattern(glob.parts), number
    for name in rule.abstract_names:
        yield Automaton.ANCHORED, globs.text_pattern(name), number
    for automaton, pattern in _peer_patterns(rule):
        yield automaton, pattern, number
    for glob in rule.programs:
        yield Automaton.CALLER, globs.path_pattern(glob.parts), condition
    for position, argument in enumerate(rule.args):
        yield Automaton.ARGUMENT, globs.text_pattern(argument), condition << 8 | position


def _peer_patterns(rule: Rule) -> Iterator[tuple[Automaton, Pattern]]:
    networks = [addresses.pattern(network) for network in rule.networks]
    names = [globs.text_pattern(host) for host in rule.hosts]
    for port in (port.to_bytes(2) for port in rule.ports):
        yield from ((Automaton.PORT, [port, *network]) for network in networks)
        yield from ((Automaton.HOST_PORT, [port, *name]) for name in names)
        if not (networks or names):
            yield Automaton.PORT, [port]
    if not rule.ports:
        yield from ((Automaton.ADDRESS, network) for network in networks)
        yield from ((Automaton.HOST, name) for name in names)
    # A name that is refused on some ports may still be needed for others.
    if Op.LOOKUP in rule.ops and not (rule.refuses and rule.ports):
        every_name = [globs.text_pattern("*")] if rule.ports else []
        yield from ((Automaton.LOOKUP, name) for name in names or every_name)


def _proxy_subjects(proxies: Iterable[hosts.Endpoint]) -> Iterator[tuple[Automaton, bytes]]:
    for peer, port in proxies:
        yield Automaton.PROXY, port.to_bytes(2) + hosts.subject(peer)
        if isinstance(peer, str):
            yield Automaton.PROXY_NAME, hosts.subject(peer)


def _bits(ops: Iterable[Op]) -> int:
    return sum(1 << op for op in set(ops))
