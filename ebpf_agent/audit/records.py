"""Turns the kernel's records into events."""

import socket
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat

import msgspec
from msgspec.structs import replace

from ebpf_agent import abi
from ebpf_agent.abi import Action, EventFlag, Op
from ebpf_agent.agents.instance import Instance
from ebpf_agent.audit.event import Event
from ebpf_agent.policy.addresses import endpoint
from ebpf_agent.policy.model import RuleInfo
lazy from ebpf_agent.kernel.generations import Generation

HEADER = struct.Struct("=2Q6I4H2BH4x")  # abi.Event, which ctypes reads several times slower
_unpack, _ARGS_AT = HEADER.unpack_from, HEADER.size
_TIME = abi.Event.time.size
_ANY_BYTES = "surrogateescape"

_OPS = {op: op.name.lower().removeprefix("unix_") for op in Op} | dict.fromkeys(
    (Op.LOOKUP, Op.RAW_SOCKET), "connect"
)
_VERDICTS = {
    Action.ALLOW: "allow",
    Action.FLAG: "flag",
    Action.REVIEW: "allow",  # it went ahead; a no from the decider is an event of its own
    Action.ASK: "flag",  # only an observing layer reports one
    Action.DENY: "deny",
    Action.KILL: "kill",
    Action.KILL_AGENT: "kill",
}
_UNRESOLVED = "The target could not be named or read in full, so no rule could admit it."
_QUARANTINED = "This agent is in quarantine, and may only read."
_UNANSWERED = "This needs an answer, and the daemon is not there to get one."
_UNHELD = "This needs an answer, and can't be made to wait for it. A yes will serve a retry."
_SECOND_NAME = "Under this name the file, or something beneath it, would escape the rule."


class Record(msgspec.Struct, gc=False):
    """An event that is not yet redacted, and what is needed to act on it."""

    event: Event
    instance: Instance | None
    birth: int
    action: int  # what the kernel did; ALLOW if it only observed
    rule: RuleInfo | None
    on_wire: bool  # the kernel could only drop a packet, or set a mark: sockets may need closing


class _Verdict(msgspec.Struct):
    event: Event  # with the fields that follow from the verdict alone
    action: int
    info: RuleInfo | None
    is_address: bool
    has_cwd: bool
    on_wire: bool


class Decoder:
    def __init__(
        self, node: str, instances: Mapping[int, Instance], generations: Mapping[int, Generation]
    ) -> None:
        self._node, self._instances, self._generations = node, instances, generations
        self._verdict = lru_cache(maxsize=4096)(self._explain)

    def decode(self, records: Sequence[bytes], boot_time: int) -> Iterator[Record]:
        """Records that differ only in their time fold into the first."""
        for record, count in _fold(records):
            (
                time, birth, number, generation, pid, ppid, uid,
                args_length, target_length, program_length, cwd_length, rule, op, action, flags,
            ) = _unpack(record)  # fmt: skip
            target_at = _ARGS_AT + args_length
            program_at = target_at + target_length
            cwd_at = program_at + program_length
            verdict = self._verdict(generation, rule, op, action, flags)
            # To fill in a copy takes half as long as to pass the fields by name.
            event = replace(verdict.event)
            event.time = boot_time + time
            event.pid, event.ppid, event.uid = pid, ppid, uid
            event.count = count
            event.program = record[program_at:cwd_at].decode("utf-8", _ANY_BYTES)
            if verdict.has_cwd:
                event.cwd = record[cwd_at : cwd_at + cwd_length].decode("utf-8", _ANY_BYTES) or "/"
            target = record[target_at:program_at]
            args = record[_ARGS_AT:target_at].decode("utf-8", _ANY_BYTES) if args_length else None
            if verdict.is_address:
                event.host = args
                event.target = (args or ".") if op == Op.LOOKUP else _peer(target, args)
            else:
                event.target = target.decode("utf-8", _ANY_BYTES) or "/"
                if args:
                    event.args = args.removesuffix("\0").split("\0")
            if instance := self._instances.get(number):
                attribute(event, instance)
            yield Record(event, instance, birth, verdict.action, verdict.info, verdict.on_wire)

    def decode_question(self, record: bytes, era: int) -> Record | None:
        """An operation that has no verdict yet, unless it is of an earlier era."""
        header = abi.Event.from_buffer_copy(record)
        if header.generation < era:
            return None
        header.rule, header.action = abi.NO_RULE, Action.REVIEW  # as which it is described
        return next(self.decode([bytes(header) + record[_ARGS_AT:]], 0))

    def _explain(self, number: int, rule: int, op: int, action: int, bits: int) -> _Verdict:
        flags = EventFlag(bits)
        generation = self._generations.get(number)
        info = generation.rules[rule] if generation and rule != abi.NO_RULE else None
        name, reason = (info.id, info.reason) if info else ("", "")
        if EventFlag.UNRESOLVED in flags:
            name, reason = "unresolved", _UNRESOLVED
        if EventFlag.QUARANTINED in flags:
            name, reason = "quarantine", _QUARANTINED
        if EventFlag.SECOND_NAME in flags:
            reason = f"{_SECOND_NAME} {reason}".strip()
        if flags & (EventFlag.UNANSWERED | EventFlag.UNHELD):
            reason = f"{_UNHELD if EventFlag.UNHELD in flags else _UNANSWERED} {reason}".strip()
        enforced = EventFlag.OBSERVED not in flags
        event = Event(
            time=0,
            node=self._node,
            op=_OPS[Op(op)],
            verdict="flag"
            if action == Action.REVIEW and not enforced
            else _VERDICTS[Action(action)],
            enforced=enforced,
            rule=name,
            reason=reason,
            policy=generation.digest if generation else "",
            truncated=EventFlag.TRUNCATED in flags,
        )
        if info and action != Action.ALLOW:
            event.profile, event.source = info.profile, info.source
        if info and op == Op.MARK:
            event.more = {"mark": info.mark}
        return _Verdict(
            event=event,
            action=action if enforced else Action.ALLOW,
            info=info,
            is_address=EventFlag.ADDRESS in flags,
            has_cwd=event.op == "exec" or (enforced and action == Action.REVIEW),
            on_wire=EventFlag.PACKET in flags or op == Op.MARK,
        )


def attribute(event: Event, instance: Instance) -> None:
    event.agent = instance.lineage[-1]
    event.instance = instance.name
    event.lineage = instance.lineage
    event.ancestors = instance.ancestors
    event.team = instance.team
    event.owner = instance.owner
    event.place = instance.place


def _fold(records: Sequence[bytes]) -> Iterable[tuple[bytes, int]]:
    keys = [record[_TIME:] for record in records]
    if len(set(keys)) == len(keys):
        return zip(records, repeat(1))
    counts = Counter(keys)
    firsts = dict(zip(reversed(keys), reversed(records), strict=True))
    return zip(map(firsts.__getitem__, counts), counts.values(), strict=True)


def _peer(subject: bytes, host: str | None) -> str:
    port, address = int.from_bytes(subject[:2]), subject[3:]
    if not address:
        return f"{host}:{port}"
    family = socket.AF_INET if subject[2] == 4 else socket.AF_INET6
    return endpoint(socket.inet_ntop(family, address), port)
