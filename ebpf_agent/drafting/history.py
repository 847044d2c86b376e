"""The audit log as `learn` and `sim` read it: from the daemon, or from a file of its lines."""

import codecs
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from typing import BinaryIO, NamedTuple

import msgspec

from ebpf_agent.errors import InputError
lazy from ebpf_agent.api.client import connect

OPERATIONS = frozenset({"exec", "read", "write", "connect", "listen"})
LOSSES = "gap", "retention"
SECOND_NAME = "Under this name the file"  # how the reason for refusing a rename or link starts
MAX_LINE = 4 << 20

_ENROLMENTS = "start", "bind"


class Binding(msgspec.Struct, frozen=True):
    profile: str
    workspace: str | None = None


class Entry(msgspec.Struct, gc=False):
    """The keys of an event that matter here."""

    time: str
    op: str
    id: int = 0
    agent: str = ""
    instance: str = ""
    lineage: tuple[str, ...] = ()
    ancestors: tuple[str, ...] = ()
    pid: int = 0
    program: str = ""
    target: str = ""
    verdict: str = "allow"
    enforced: bool = True
    rule: str = ""
    reason: str = ""
    count: int = 1
    args: tuple[str, ...] = ()
    cwd: str = ""
    host: str | None = None
    decider: str | None = None
    truncated: bool = False
    profile: str | None = None
    layers: tuple[Binding, ...] = ()
    removed: int = 0
    mark: str = ""


class Selection(NamedTuple):
    """Losses and earlier enrolments come with it, since they bear on what is selected."""

    agent: str | None = None
    since: int | None = None  # nanoseconds since 1970
    until: int | None = None


def timestamp(nanoseconds: int) -> str:
    """Spell a time as the log does, in which form times sort as text."""
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)
    return f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z"


def from_daemon(selection: Selection) -> Iterator[Entry]:
    agent, since, until = selection
    with connect() as daemon:
        batches = chain(
            daemon.events(agent=agent, ops=_ENROLMENTS, until=since - 1) if since else (),
            daemon.events(agent=agent, since=since, until=until),
            daemon.events(ops=LOSSES, since=since, until=until) if agent else (),
        )
        yield from _entries(chain.from_iterable(batches), "the daemon's log")


def from_file(file: BinaryIO, selection: Selection) -> Iterator[Entry]:
    lines = iter(partial(file.readline, MAX_LINE), b"")
    since = timestamp(selection.since or 0)
    until = "~" if selection.until is None else timestamp(selection.until)
    agent = selection.agent
    for entry in _entries(lines, getattr(file, "name", "-")):
        if entry.time > until or (entry.time < since and entry.op not in _ENROLMENTS):
            continue
        names = entry.agent, entry.instance, *entry.lineage, *entry.ancestors
        if agent is None or agent in names or entry.op in LOSSES:
            yield entry


_decode = msgspec.json.Decoder(Entry).decode


def _entries(lines: Iterable[bytes], source: str) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        try:
            yield _decode(line)
        except ValueError:
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield _decode_slowly(line, f"{source}:{number}")


def _decode_slowly(line: bytes, place: str) -> Entry:
    """msgspec refuses the escapes that stand for bytes that are not UTF-8."""
    if len(line) >= MAX_LINE:
        raise InputError(f"{place}: a line is over the limit of {MAX_LINE >> 20} MiB")
    try:
        fields = json.loads(line.decode("utf-8-sig"))
        entry = msgspec.convert(fields, Entry)
        json.dumps(fields, ensure_ascii=False).encode(errors="surrogateescape")
    except (ValueError, RecursionError) as error:
        cause = f"not an event ({error}); give the lines of `ebpf-agent events --json`"
        raise InputError(f"{place}: {cause}") from None
    return entry


class Instance:
    """One run of an agent. `layers` is empty if its start is not in the log."""

    def __init__(self, name: str, parent: Instance | None = None) -> None:
        self.name = name
        self.ancestors: tuple[str, ...] = (*parent.ancestors, parent.name) if parent else ()
        self.top: Instance = parent.top if parent else self  # of those in the selection
        self.layers: tuple[Binding, ...] = ()
        self.own: Binding | None = None  # the layer that it was started with


class Instances:
    def __init__(self) -> None:
        self._named: dict[str, Instance] = {}

    def of(self, entry: Entry) -> Instance:
        instance = self._named.get(entry.instance)
        if instance is None:
            parent = self._named.get(entry.ancestors[-1]) if entry.ancestors else None
            instance = self._named[entry.instance] = Instance(entry.instance, parent)
        return instance

    def follow(self, entry: Entry) -> None:
        """Take note of a step in an instance's life. Other entries are ignored."""
        if entry.op == "bind":
            self.of(entry).layers = entry.layers
        elif entry.op == "start":
            self._named.pop(entry.instance, None)  # a name may come round again
            instance = self.of(entry)
            instance.layers = entry.layers or (Binding(entry.target),)
            own = [layer for layer in instance.layers if layer.profile == entry.target]
            instance.own = (own or instance.layers)[-1]


class Gaps:
    """Counts the events that were lost while the selected agents were at work."""

    _DELAY = timedelta(seconds=10)  # a gap is recorded after the loss

    def __init__(self) -> None:
        self._gaps: list[Entry] = []
        self.removed = 0  # by retention, which does not say whose they were

    def add(self, entry: Entry) -> None:
        if entry.op == "gap":
            self._gaps.append(entry)
        self.removed += entry.removed

    def between(self, first: str, last: str) -> int:
        try:
            end = f"{datetime.fromisoformat(last) + self._DELAY:%Y-%m-%dT%H:%M:%S.%f}Z"
        except ValueError, OverflowError:
            end = last
        return sum(gap.count for gap in self._gaps if first <= gap.time <= end)


def reaches_resolver(entry: Entry) -> bool:
    """A configured resolver needs no rule, and the log does not say which those were."""
    return entry.op == "connect" and entry.target.endswith(":53") and entry.verdict == "allow"


def is_for_rules(entry: Entry) -> bool:
    """Tell whether a profile's rules could have judged the operation by what the log has of it."""
    return not (
        entry.target in ("", "raw socket", "source route")
        or entry.rule in ("unresolved", "quarantine")
        or entry.reason.startswith(SECOND_NAME)
    )
