"""Has the walker judge what an agent has done, and writes the records that the kernel would."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.abi import Action, EventFlag, Hold, Mode, Op, RuleFlag
from ebpf_agent.kernel.bcc.traces import Endpoint, Operation
from ebpf_agent.policy import walker
from ebpf_agent.policy.compiler import Compiled
from ebpf_agent.policy.model import Policy
from ebpf_agent.policy.walker import Verdict

_REMEMBERED = 1 << 16
_DNS_PORT = 53
_ANY_HOST = "name.invalid"  # no rule names hosts here, so one stands for all
_ALLOWED = Verdict(Action.ALLOW, None, enforced=True)
_action = attrgetter("action")


class Program(NamedTuple):
    path: str
    trusted: bool  # root owns it


class Actor(NamedTuple):
    slot: abi.Agent
    root: abi.Agent  # of its lineage
    program: Program
    cwd: Callable[[], str]
    workspace: Callable[[int], str | None]
    is_resolver: Callable[[Endpoint], bool]
    owns_server: Callable[[str], bool]


class Judge:
    def __init__(self, generation: int, policy: Policy, compiled: Compiled) -> None:
        self._generation, self._links, self._compiled = generation, policy.links, compiled
        self._profiles = {number: name for name, number in compiled.numbers.items()}
        self._numbers = {rule: number for number, rule in enumerate(compiled.rules)}
        self._recorded: set[int] = set()
        self._verdict = lru_cache(_REMEMBERED // 4)(self._walk)
        self._tables = lru_cache(None)(self._vary)

    def records(self, event: abi.Event, actor: Actor, operation: Operation) -> Iterator[bytes]:
        """Also puts the operation's marks on the tree."""
        verdicts, recorded = [], False
        for binding in actor.slot.bindings[: actor.slot.binding_count]:
            name = self._profiles[binding.profile]
            if (profile := self._compiled.profiles[name]).mode != Mode.DISABLED:
                verdicts.append(self._ask(event, actor, operation, name, binding.workspace))
                recorded |= bool(profile.record >> operation.op & 1) and not operation.new_name
        enforced = max((v for v in verdicts if v.enforced), key=_action, default=_ALLOWED)
        observed = max((v for v in verdicts if not v.enforced), key=_action, default=_ALLOWED)

        def record(verdict: Verdict, flags: int = 0, op: Op | None = None) -> bytes:
            return self._record(event, actor.program.path, operation, verdict, flags, op)

        if actor.slot.holds & Hold.QUARANTINE.value and operation.op != Op.READ:
            if not operation.new_name:
                yield record(replace(_ALLOWED, action=Action.DENY), EventFlag.QUARANTINED)
            return
        if enforced.action == Action.REVIEW:
            reviews = {v.rule: v for v in verdicts if v.enforced and v.action == Action.REVIEW}
            operation = operation._replace(cwd=operation.cwd or actor.cwd())  # for the decider
            yield from map(record, reviews.values())
        elif enforced.action:
            yield record(enforced)
        if observed.action > enforced.action:
            yield record(observed)
        elif not enforced.action and recorded and self._is_news(event, operation):
            yield record(enforced if enforced.rule else replace(observed, enforced=True))
        for verdict in verdicts:  # even after a kill, since the operation has happened
            for mark in verdict.marks:
                if self._mark(actor.root, mark, verdict.enforced):
                    rules = verdict.rule, *self._compiled.rules
                    rule = next(each for each in rules if each and each.mark == mark)
                    yield record(Verdict(Action.ALLOW, rule, verdict.enforced), op=Op.MARK)

    def _ask(
        self, event: abi.Event, actor: Actor, operation: Operation, name: str, holder: int
    ) -> Verdict:
        """What one of the agent's profiles says."""
        profile, op, target = self._compiled.profiles[name], operation.op, operation.target
        enforces = profile.mode == Mode.ENFORCE
        if event.flags & EventFlag.UNRESOLVED.value:
            return Verdict(Action.DENY, None, enforces)
        if op >= Op.RAW_SOCKET:
            return self._default(profile, op)
        marks = actor.root.marks | (0 if enforces else actor.root.observed_marks)
        own_server = op == Op.UNIX_CONNECT and actor.owns_server(str(target))
        variant = own_server, bool(event.flags & EventFlag.TRUNCATED.value)
        setting = name, actor.program, actor.workspace(holder), marks, variant
        verdict = (self._walk if op == Op.EXEC else self._verdict)(operation, *setting)
        if operation.new_name:
            after = self._verdict(Operation(op, operation.new_name), *setting)
            escapes = verdict.action > after.action or set(verdict.marks) - set(after.marks)
            return verdict if escapes else replace(_ALLOWED, enforced=enforces)
        if (
            op == Op.CONNECT
            and isinstance(target, Endpoint)
            and target.port == _DNS_PORT
            and verdict.action >= Action.ASK
            and verdict.rule == self._default(profile, op).rule
            and actor.is_resolver(target)
        ):
            return self._verdict(Operation(Op.LOOKUP, _ANY_HOST), *setting)
        return verdict

    def _default(self, profile: abi.Profile, op: Op) -> Verdict:
        numbers = (defaults[op] for defaults in profile.defaults)
        rules = (self._compiled.rules[number] for number in numbers if number != abi.NO_RULE)
        rule = max(rules, key=_action, default=None)
        return Verdict(rule.action if rule else Action.ALLOW, rule, profile.mode == Mode.ENFORCE)

    def _walk(
        self,
        operation: Operation,
        profile: str,
        program: Program,
        workspace: str | None,
        marks: int,
        variant: tuple[bool, bool],
    ) -> Verdict:
        aliases = self._links.get(operation.file, ()) if operation.file else ()
        verdicts = (
            walker.check(
                self._tables(*variant),
                profile,
                operation.op.name.lower().removeprefix("unix_"),
                str(operation.target),
                operation.args[1:],
                program=caller,
                workspace="/" if workspace == "" else workspace,
                invoked=second,
                marks=[name for name, bit in self._compiled.marks.items() if bit & marks],
            )
            for caller in ([program.path] if program.trusted else [program.path, None])
            for second in (operation.invoked, *map(os.fsdecode, aliases))
        )
        verdict = max(verdicts, key=_action)
        # Such a rule only steers libc, which can't be done afterwards.
        entry = self._compiled.entries[self._numbers[verdict.rule]] if verdict.rule else abi.Rule()
        if entry.flags & RuleFlag.UNRECORDED:
            return replace(_ALLOWED, enforced=verdict.enforced)
        return verdict

    def _vary(self, own_server: bool, truncated: bool) -> Compiled:
        """The tables, with what is known beyond the walker's ken written into their rules."""
        entries = list(map(abi.Rule.from_buffer_copy, self._compiled.entries))
        for entry in entries:
            if own_server and entry.flags & RuleFlag.SPARES_OWN:
                entry.ops = 0
            if truncated and entry.action != Action.ALLOW:  # the unseen ones may match
                entry.args = 0
        return replace(self._compiled, entries=entries)

    def _is_news(self, event: abi.Event, operation: Operation) -> bool:
        if operation.op == Op.EXEC:
            return True
        if (key := hash((event.instance, operation.op, operation.target))) in self._recorded:
            return False
        if len(self._recorded) == _REMEMBERED:
            self._recorded.clear()
        self._recorded.add(key)
        return True

    def _mark(self, root: abi.Agent, mark: str, enforced: bool) -> bool:
        """Returns whether it is new."""
        field, bit = "marks" if enforced else "observed_marks", self._compiled.marks[mark]
        setattr(root, field, (before := getattr(root, field)) | bit)
        return not before & bit

    def _record(
        self,
        traced: abi.Event,
        program: str,
        operation: Operation,
        verdict: Verdict,
        flags: int,
        op: Op | None,
    ) -> bytes:
        event, target = abi.Event.from_buffer_copy(traced), operation.target
        event.generation, event.op, event.action = self._generation, operation.op, verdict.action
        event.rule = self._numbers[verdict.rule] if verdict.rule else abi.NO_RULE
        if operation.new_name:
            event.op, target, flags = Op.WRITE, operation.new_name, flags | EventFlag.SECOND_NAME
        if op:
            event.op = op
        if not verdict.enforced:
            flags |= EventFlag.OBSERVED
        elif verdict.action >= Action.ASK:
            event.action, flags = max(verdict.action, Action.KILL), flags | EventFlag.PACKET
        if isinstance(target, Endpoint):
            flags |= EventFlag.ADDRESS
            subject = target.port.to_bytes(2) + bytes([target.address.version])
            subject += target.address.packed
        else:
            subject = os.fsencode(target)
        event.flags |= flags
        args = b"".join(os.fsencode(each) + b"\0" for each in operation.args)
        text = args, subject, os.fsencode(program), os.fsencode(operation.cwd)
        event.args_length, event.target_length, event.program_length, event.cwd_length = map(
            len, text
        )
        return b"".join([bytes(event), *text])
