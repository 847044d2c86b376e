"""One record of the audit log, and its line of JSON."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from time import gmtime, strftime
from typing import Annotated

import msgspec

from ebpf_agent.agents.places import Place


class Event(msgspec.Struct, kw_only=True, gc=False):
    """Names come from `os.fsdecode`, so any string may hold lone surrogates."""

    id: int = 0  # assigned by the store
    time: int  # nanoseconds since 1970
    node: str
    agent: str = ""
    instance: str = ""
    lineage: tuple[str, ...] = ()  # IDs, from the root agent down to this one
    pid: int = 0
    ppid: int = 0
    uid: int = 0
    program: str = ""
    op: str
    target: str = ""
    verdict: str = "allow"
    enforced: bool = True
    rule: str = ""
    reason: str = ""
    policy: str = ""
    count: int = 1
    args: list[str] | None = None
    cwd: str | None = None
    host: str | None = None
    team: str | None = None
    decider: str | None = None
    truncated: bool = False
    profile: str | None = None  # of a violation: where its rule is written
    source: str | None = None  # and that rule's file:line
    more: dict[str, object] | None = None  # further keys of the JSON, for the rarer records
    owner: int | None = None  # the user who started the instance
    ancestors: tuple[str, ...] = ()  # the instances above this one, which its events count toward
    place: Place | None = None


class _Line(msgspec.Struct, omit_defaults=True, gc=False):
    """The public form. Fields without a default are in every line."""

    id: int
    time: str
    node: str
    agent: str
    instance: str
    lineage: tuple[str, ...]
    pid: int
    ppid: int
    uid: int
    program: str
    op: str
    target: str
    verdict: str
    enforced: bool
    rule: str
    reason: str
    policy: str
    count: int
    args: list[str] | None = None
    cwd: str | None = None
    host: str | None = None
    team: str | None = None
    decider: str | None = None
    truncated: bool = False
    profile: str | None = None
    source: str | None = None
    owner: int | None = None
    ancestors: tuple[str, ...] | None = None
    container_id: str | None = None
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    image: str | None = None


class Facts(msgspec.Struct, gc=False):
    """What the filters ask about, read back from a line."""

    id: int
    moment: Annotated[datetime, msgspec.Meta(tz=True)] = msgspec.field(name="time")
    agent: str
    instance: str
    lineage: tuple[str, ...]
    op: str
    target: str
    verdict: str
    owner: int | None = None
    ancestors: tuple[str, ...] = ()

    @property
    def time(self) -> int:
        return (self.moment - _EPOCH) // _MICROSECOND * 1000


_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
_DIGITS = [f"{number:03}" for number in range(1000)]  # twice as fast as formatting each
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Facts).decode


def to_lines(events: Iterable[Event]) -> list[bytes]:
    """One for each, without a newline. A byte that is not UTF-8 reads `\\udcXX`."""
    lines = []
    start = end = 0
    second = ""
    for event in events:
        if not start <= event.time < end:
            seconds = event.time // 10**9
            start, end = seconds * 10**9, (seconds + 1) * 10**9
            second = strftime("%Y-%m-%dT%H:%M:%S", gmtime(seconds))
        micros = (event.time - start) // 1000
        is_exec = event.op == "exec"
        line = _Line(
            event.id,
            f"{second}.{_DIGITS[micros // 1000]}{_DIGITS[micros % 1000]}Z",
            event.node,
            event.agent,
            event.instance,
            event.lineage,
            event.pid,
            event.ppid,
            event.uid,
            event.program,
            event.op,
            event.target,
            event.verdict,
            event.enforced,
            event.rule,
            event.reason,
            event.policy,
            event.count,
            (event.args or []) if is_exec else None,
            (event.cwd or "") if is_exec else None,
            event.host,
            event.team or None,
            event.decider or None,
            event.truncated,
            event.profile,
            event.source,
            event.owner,
            event.ancestors or None,
        )
        if place := event.place:
            line.container_id, line.namespace = place.container_id, place.namespace
            line.pod, line.container, line.image = place.pod, place.container, place.image
        fields = _with_more(line, event.more) if event.more else line
        try:
            lines.append(_encode(fields))
        except UnicodeEncodeError:  # msgspec refuses lone surrogates; json escapes them
            lines.append(json.dumps(msgspec.to_builtins(fields), separators=(",", ":")).encode())
    return lines


def _with_more(line: _Line, more: dict[str, object]) -> object:
    """What the index holds can't be overridden."""
    extra = {key: value for key, value in more.items() if key not in Facts.__struct_encode_fields__}
    return msgspec.to_builtins(line) | extra


def moment_of(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def read_facts(line: bytes) -> Facts | None:
    """None if the line is no event, which takes tampering."""
    try:
        try:
            return _decode(line)
        except msgspec.DecodeError:  # as for a lone surrogate
            return msgspec.convert(json.loads(line), Facts)
    except ValueError, RecursionError:
        return None
