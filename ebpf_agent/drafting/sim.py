"""Replays logged operations against a policy, and gathers the verdicts that would change."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from ebpf_agent.abi import Action, Mode, Op, RuleFlag
from ebpf_agent.audit.redact import REDACTED
from ebpf_agent.drafting import history
from ebpf_agent.drafting.findings import Change, Doubt, Result, Tally
from ebpf_agent.drafting.history import Binding, Entry, Gaps, Instance, Instances
from ebpf_agent.drafting.judge import NO_MARKS, Judge
from ebpf_agent.errors import InputError
from ebpf_agent.explain.commands import invoked_path
from ebpf_agent.explain.wording import REFUSALS
from ebpf_agent.policy import protection
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.fields import suggest
from ebpf_agent.policy.model import Policy, Rule
from ebpf_agent.policy.walker import Verdict

_WORDS = {action: action.name.lower().removesuffix("_agent") for action in Action}
_ASKING = "review", "ask"


@dataclass(slots=True)
class _Run:
    """What the replay remembers of an instance."""

    # The topmost instance keeps its tree's marks. Enforcing layers see only those that one set.
    marks: frozenset[str] = NO_MARKS
    enforced_marks: frozenset[str] = NO_MARKS
    servers: set[str] = field(default_factory=set)  # Unix sockets that it or a sub-agent opened
    replayed: bool = False
    records_reads: bool = False
    newly_refused: bool = False

    def mark(self, names: Collection[str], enforced: bool) -> None:
        if names:
            self.marks = self.marks.union(names)
            self.enforced_marks = self.enforced_marks.union(names if enforced else ())


class Simulation:
    def __init__(
        self, policy: Policy, compiled: Compiled, profile: str | None, examples: int
    ) -> None:
        """`profile` takes the place of the one with which each topmost instance was started."""
        if profile and profile not in policy.profiles:
            raise InputError(f"unknown profile {profile!r}; {suggest(profile, policy.profiles)}")
        self._policy, self._profile, self._examples = policy, profile, examples
        self._judge = Judge(compiled)
        self._judge_of_own_servers = self._judge.without(RuleFlag.SPARES_OWN)
        self._unrecorded = self._judge.rules_with(RuleFlag.UNRECORDED)
        self._bindings = lru_cache(4096)(self._choose_bindings)
        self._instances = Instances()
        self._runs: defaultdict[str, _Run] = defaultdict(_Run)
        self._used: set[str] = set()
        self._result = Result()
        self._with_args = self._profiles_with(lambda rule: rule.args)
        self._with_hosts = self._profiles_with(lambda rule: rule.hosts)
        self._observing = {n for n, p in policy.profiles.items() if p.mode == Mode.OBSERVE}
        self.needs_whole_runs = bool(policy.marks)  # since a mark may have been set at any time

    def replay(self, entries: Iterable[Entry], since: str = "") -> Result:
        """Entries before the time `since` only set marks."""
        result, gaps, first, last = self._result, Gaps(), "", ""
        for entry in _without_twins(entries):
            if entry.op in history.OPERATIONS:
                self._replay(entry, counts=entry.time >= since)
            elif entry.op == "mark":
                self._replay_mark(entry)
            elif entry.op in history.LOSSES:
                gaps.add(entry)
                continue
            else:
                self._instances.follow(entry)
            first, last = first or entry.time, entry.time
        runs = [run for run in self._runs.values() if run.replayed]
        result.runs = len(runs)
        result.doubts[Doubt.GAPS] = gaps.between(max(first, since), last)
        result.doubts[Doubt.RETENTION] = gaps.removed
        if self._used & self._profiles_with(lambda rule: Op.READ in rule.ops):
            result.doubts[Doubt.UNRECORDED_READS] = sum(not run.records_reads for run in runs)
        result.doubts[Doubt.REPEATS] = sum(bool(run.marks) for run in self._runs.values())
        held = {rule for name in self._used for rule in self._rules(name) if rule.programs}
        result.doubts[Doubt.CALLERS] = sum(
            rule.info.file == self._policy.file and Op.EXEC not in rule.ops for rule in held
        )
        return result

    def _replay(self, entry: Entry, *, counts: bool) -> None:
        if entry.decider and entry.verdict in ("flag", "kill"):
            return  # the answer to a review, whose operation has its own event
        instance, run = self._instances.of(entry), self._runs[entry.instance]
        own = instance.top.own
        bindings, doubt = self._bindings(instance.layers, own)
        if not doubt and (entry.verdict != "allow" or entry.op == "connect" or not entry.target):
            doubt = _why_not_replayed(entry)
        if doubt:
            self._result.doubts[doubt] += entry.count * counts
            return
        try:
            verdict = self._verdict(bindings, entry, instance, counts)
        except InputError as error:
            raise InputError(f"event {entry.id}: {error}") from None
        if not counts:
            return
        self._result.replayed += entry.count
        if not run.replayed:
            run.replayed = True
            self._result.doubts[Doubt.NO_WORKSPACE] += not instance.layers
        if entry.op == "read" and entry.verdict == "allow":
            run.records_reads = True
        if run.newly_refused:
            self._result.doubts[Doubt.AFTER_REFUSAL] += entry.count
        if entry.op in ("exec", "connect") or REDACTED in entry.target:
            self._doubt_text(bindings, entry)
        if verdict.action or entry.verdict != "allow" or entry.decider:
            self._compare(entry, verdict, run)

    def _choose_bindings(
        self, layers: tuple[Binding, ...], own: Binding | None
    ) -> tuple[tuple[Binding, ...], Doubt | None]:
        if self._profile:
            layers = tuple(
                Binding(self._profile, layer.workspace) if layer == own else layer
                for layer in layers
            )
            layers += () if own else (Binding(self._profile),)
        if not layers:
            return (), Doubt.NO_START
        names = {layer.profile for layer in layers}
        if unknown := names - self._policy.profiles.keys():
            self._result.unknown_profiles |= unknown
            return (), Doubt.UNKNOWN_PROFILE
        self._used |= names
        return layers, None

    def _verdict(
        self, bindings: tuple[Binding, ...], entry: Entry, instance: Instance, counts: bool
    ) -> Verdict:
        judge, tree = self._judge, self._runs[instance.top.name]
        if entry.op == "connect" and entry.target in self._runs[instance.name].servers:
            judge = self._judge_of_own_servers
        elif entry.op == "listen" and entry.target[0] in "/@":
            for name in (*instance.ancestors, instance.name):
                self._runs[name].servers.add(entry.target)
        verdicts = self._ask(judge, bindings, entry, tree)
        verdict = verdicts[0] if len(verdicts) == 1 else max(verdicts, key=_rank)
        invoked = entry.op == "exec" and invoked_path(entry.target, entry.args, entry.cwd)
        if invoked and invoked != entry.target:
            verdicts += self._ask(judge, bindings, entry, tree, invoked)
            if _rank(second := max(verdicts, key=_rank)) > _rank(verdict):
                self._result.doubts[Doubt.INVOKED_PATH] += entry.count * counts
                verdict = second
        is_declined = entry.verdict == "deny" and _has_answer(entry, verdict)
        if self.needs_whole_runs and not verdict.refused and not is_declined:
            for each in verdicts:
                tree.mark(each.marks, each.enforced)
        return verdict

    def _ask(
        self,
        judge: Judge,
        bindings: tuple[Binding, ...],
        entry: Entry,
        tree: _Run,
        invoked: str | None = None,
    ) -> list[Verdict]:
        verdicts = []
        for each in bindings:
            marks = tree.marks if each.profile in self._observing else tree.enforced_marks
            verdicts.append(judge.verdict(each, entry, marks, invoked))
        return verdicts

    def _replay_mark(self, entry: Entry) -> None:
        """The operation that set a mark may be unrecorded, but the mark's event has its target."""
        instance = self._instances.of(entry)
        bindings, _ = self._bindings(instance.layers, instance.top.own)
        tree = self._runs[instance.top.name]
        for op in history.OPERATIONS if entry.target else ():
            with suppress(InputError):  # not a target for this kind of operation
                verdicts = self._ask(self._judge, bindings, replace(entry, op=op), tree)
                if not any(each.refused for each in verdicts):
                    for each in verdicts:
                        tree.mark({entry.mark}.intersection(each.marks), each.enforced)

    def _doubt_text(self, bindings: tuple[Binding, ...], entry: Entry) -> None:
        profiles = [binding.profile for binding in bindings]
        if REDACTED in entry.target or (
            not self._with_args.isdisjoint(profiles)
            and (entry.truncated or any(REDACTED in word for word in entry.args))
        ):
            self._result.doubts[Doubt.HIDDEN_TEXT] += entry.count
        elif _lacks_host(entry) and not self._with_hosts.isdisjoint(profiles):
            self._result.doubts[Doubt.UNKNOWN_HOST] += entry.count

    def _compare(self, entry: Entry, verdict: Verdict, run: _Run) -> None:
        rule, doubts = verdict.rule, self._result.doubts
        # Only the daemon knows which files are its own, and no policy opens them.
        is_guarded = entry.profile == protection.NAME and entry.rule not in protection.NAME_GUARDS
        if is_guarded or rule in self._unrecorded:
            return
        was = entry.verdict if entry.enforced else f"({entry.verdict})"
        now = _WORDS[verdict.action]
        if now in _ASKING and verdict.enforced:
            if _has_answer(entry, verdict):
                return
            doubts[Doubt.DECIDER] += entry.count
        elif now != "allow" and not verdict.enforced:
            now = "(flag)" if now in _ASKING else f"({now})"
        if entry.decider and was == "allow":
            was = "approved"
        if was == now:
            return
        change = Change(was, now, rule, "" if rule else entry.rule)
        run.newly_refused |= change.is_new_denial
        if was in REFUSALS and now not in REFUSALS:
            doubts[Doubt.AFTER_ADMISSION] += entry.count
        agents = self._result.changes.setdefault(change, {})
        tally = agents.get(entry.agent) or agents.setdefault(entry.agent, Tally())
        tally.count += entry.count
        if len(tally.examples) < self._examples:
            tally.examples.setdefault((entry.op, entry.target), entry)

    def _rules(self, name: str) -> Iterator[Rule]:
        profile = self._policy.profiles[name]
        for key, held in profile.layers.items() if profile.mode != Mode.DISABLED else ():
            if key != protection.NAME:
                layer = self._policy.layers[key]
                yield from (rule for rule in layer.rules if rule.info.id in held)
                yield from layer.defaults

    def _profiles_with(self, test: Callable[[Rule], object]) -> set[str]:
        return {name for name in self._policy.profiles if any(map(test, self._rules(name)))}


def _why_not_replayed(entry: Entry) -> Doubt | None:
    if not history.is_for_rules(entry):
        return Doubt.NOT_FOR_RULES
    return Doubt.RESOLVER if history.reaches_resolver(entry) else None


def _lacks_host(entry: Entry) -> bool:
    is_local = entry.target.startswith(("/", "@", "127.", "[::1]"))
    return entry.op == "connect" and not (entry.host or is_local)


def _has_answer(entry: Entry, verdict: Verdict) -> bool:
    """Tell whether the rule that would turn to a decider did so at the time."""
    rule = verdict.rule
    return bool(rule and rule.decider and (rule.id, rule.decider) == (entry.rule, entry.decider))


def _rank(verdict: Verdict) -> tuple[bool, Action, bool]:
    """A refusal counts for more than whatever an observing layer says."""
    return verdict.refused, verdict.action, verdict.enforced


def _without_twins(entries: Iterable[Entry]) -> Iterator[Entry]:
    """An operation has a second event if an observing layer was stricter. Keep one, as by _rank."""
    held = None
    for entry in entries:
        if held is None:
            held = entry
        elif entry.enforced or _operation(entry) != _operation(held):
            yield held
            held = entry
        elif not (held.enforced and held.verdict in REFUSALS):
            held = entry
    if held:
        yield held


def _operation(entry: Entry) -> tuple[object, ...]:
    return entry.time, entry.pid, entry.op, entry.target
