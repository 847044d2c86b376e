"""Turns the kernel's records into events."""

import socket
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ebpf_agent import abi
from ebpf_agent.abi import Action, EventFlag, Op
from ebpf_agent.agents.instance import Instance
from ebpf_agent.audit.event import Event
from ebpf_agent.policy.model import RuleInfo

if TYPE_CHECKING:
    from ebpf_agent.kernel.generations import Generation

HEADER = struct.Struct("=2Q6I4H3B5x")  # abi.Event, which ctypes reads several times slower
_TIME = abi.Event.time.size

_OPS = {op: op.name.lower().removeprefix("unix_") for op in Op} | dict.fromkeys(
    (Op.LOOKUP, Op.RAW_SOCKET), "connect"
)
_VERDICTS = {
    Action.ALLOW: "allow",
    Action.FLAG: "flag",
    Action.REVIEW: "allow",  # it went ahead; a no from the decider is an event of its own
    Action.DENY: "deny",
    Action.KILL: "kill",
    Action.KILL_AGENT: "kill",
}
_UNRESOLVED = "The target could not be named or read in full, so no rule could admit it."
_QUARANTINED = "This agent is in quarantine, and may only read."
_SECOND_NAME = "Under this name the file, or something beneath it, would escape the rule."


class Record(NamedTuple):
    """An event that is not yet redacted, and what is needed to act on it."""

    event: Event
    instance: Instance | None
    birth: int
    action: int  # what the kernel did; ALLOW if it only observed
    rule: RuleInfo | None
    on_wire: bool  # the kernel could only drop a packet


class _Verdict(NamedTuple):
    op: str
    verdict: str
    enforced: bool
    rule: str
    reason: str
    policy: str
    action: int
    info: RuleInfo | None
    is_address: bool
    truncated: bool
    on_wire: bool
    source: tuple[str, str] | None


class Decoder:
    def __init__(
        self, node: str, instances: Mapping[int, Instance], generations: Mapping[int, "Generation"]
    ) -> None:
        self._node, self._instances, self._generations = node, instances, generations
        self._verdict = lru_cache(maxsize=4096)(self._explain)

    def decode(self, records: Iterable[bytes], boot_time: int) -> Iterator[Record]:
        """Records that differ only in their time fold into the first."""
        firsts: dict[bytes, bytes] = {}
        repeats: Counter[bytes] = Counter()
        for record in records:
            if firsts.setdefault(record[_TIME:], record) is not record:
                repeats[record[_TIME:]] += 1
        for key, record in firsts.items():
            yield self._decode(record, boot_time, 1 + repeats.get(key, 0))

    def _decode(self, record: bytes, boot_time: int, count: int) -> Record:
        (
            time, birth, number, generation, pid, ppid, uid,
            args_length, target_length, program_length, cwd_length, rule, op, action, flags,
        ) = HEADER.unpack_from(record)  # fmt: skip
        target_at = HEADER.size + args_length
        program_at = target_at + target_length
        cwd_at = program_at + program_length
        verdict = self._verdict(generation, rule, op, action, flags)
        target = record[target_at:program_at]
        event = Event(
            time=boot_time + time,
            node=self._node,
            pid=pid,
            ppid=ppid,
            uid=uid,
            program=_text(record[program_at:cwd_at]),
            op=verdict.op,
            target=_text(target) or "/",
            verdict=verdict.verdict,
            enforced=verdict.enforced,
            rule=verdict.rule,
            reason=verdict.reason,
            policy=verdict.policy,
            count=count,
            truncated=verdict.truncated,
        )
        if verdict.source:
            event.profile, event.source = verdict.source
        if verdict.op == "exec" or verdict.action == Action.REVIEW:
            event.cwd = _text(record[cwd_at : cwd_at + cwd_length]) or "/"
        if verdict.is_address:
            event.host = _text(record[HEADER.size : target_at]) or None
            event.target = (event.host or ".") if op == Op.LOOKUP else _endpoint(target, event.host)
        elif args_length:
            event.args = _text(record[HEADER.size : target_at]).removesuffix("\0").split("\0")
        if instance := self._instances.get(number):
            attribute(event, instance)
        return Record(event, instance, birth, verdict.action, verdict.info, verdict.on_wire)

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
        enforced = EventFlag.OBSERVED not in flags
        return _Verdict(
            op=_OPS[Op(op)],
            verdict="flag"
            if action == Action.REVIEW and not enforced
            else _VERDICTS[Action(action)],
            enforced=enforced,
            rule=name,
            reason=reason,
            policy=generation.digest if generation else "",
            action=action if enforced else Action.ALLOW,
            info=info,
            is_address=EventFlag.ADDRESS in flags,
            truncated=EventFlag.TRUNCATED in flags,
            on_wire=EventFlag.PACKET in flags,
            source=(info.profile, info.source) if info and action != Action.ALLOW else None,
        )


def attribute(event: Event, instance: Instance) -> None:
    event.agent = instance.id
    event.instance = instance.name
    event.lineage = instance.lineage
    event.ancestors = instance.ancestors
    event.team = instance.team
    event.owner = instance.owner


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _endpoint(subject: bytes, host: str | None) -> str:
    port, address = int.from_bytes(subject[:2]), subject[3:]
    if not address:
        return f"{host}:{port}"
    if subject[2] == 4:
        return f"{socket.inet_ntoa(address)}:{port}"
    return f"[{socket.inet_ntop(socket.AF_INET6, address)}]:{port}"
