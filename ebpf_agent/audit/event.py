"""One record of the audit log, and its line of JSON."""

import json
from functools import lru_cache
from time import gmtime, strftime

import msgspec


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

    # These two serve the store's filters and are not in the JSON.
    owner: int | None = None  # the user who started the instance
    ancestors: tuple[str, ...] = ()  # the instances above this one, which its events count toward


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


_encode = msgspec.json.Encoder().encode


def to_json(event: Event) -> bytes:
    """The event as one line, without a newline. A byte that is not UTF-8 reads `\\udcXX`."""
    is_exec = event.op == "exec"
    line = _Line(
        event.id,
        _iso_time(event.time),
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
    )
    fields = msgspec.to_builtins(line) | event.more if event.more else line
    try:
        return _encode(fields)
    except UnicodeEncodeError:  # msgspec refuses lone surrogates; json escapes them
        return json.dumps(msgspec.to_builtins(fields), separators=(",", ":")).encode()


def _iso_time(nanoseconds: int) -> str:
    digits = str(nanoseconds).zfill(10)  # slicing text is twice as fast as dividing and padding
    return f"{_iso_second(digits[:-9])}.{digits[-9:-3]}Z"


@lru_cache(maxsize=16)
def _iso_second(seconds: str) -> str:
    return strftime("%Y-%m-%dT%H:%M:%S", gmtime(int(seconds)))
