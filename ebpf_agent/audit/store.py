"""The audit log on disk: one SQLite file, with one writer and any number of readers."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ebpf_agent.audit.event import Event, to_json
from ebpf_agent.errors import Error

_VERSION = 1
# The columns before `line` serve the filters. They have no indexes, which every append would pay.
_SCHEMA = f"""
BEGIN;
CREATE TABLE events (
    id      INTEGER PRIMARY KEY,
    time    INTEGER NOT NULL,  -- nanoseconds since 1970
    owner   INTEGER NOT NULL,  -- a uid, or -1 for nobody
    family  TEXT NOT NULL,     -- the IDs and instances of the agent and its ancestors, a line each
    op      TEXT NOT NULL,
    verdict TEXT NOT NULL,
    target  TEXT NOT NULL,
    line    TEXT NOT NULL      -- the event as JSON
);
CREATE TABLE positions (ring TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
COMMIT;
"""
# A query ends after this many rows or bytes, to bound its memory and its hold on the WAL.
_PAGE_ROWS = 100_000
_PAGE_BYTES = 1 << 20
_MAX_INTEGER = 2**63 - 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """An event must meet every condition that is set."""

    id: int | None = None
    agent: str | None = None  # an ID or an instance, with its sub-agents
    since: int | None = None  # nanoseconds since 1970, inclusive
    until: int | None = None  # likewise
    ops: Sequence[str] = ()
    target: str | None = None  # exact, or a glob if it has * or ?
    verdicts: Sequence[str] = ()
    owner: int | None = None  # only instances that this user started; None for root


class Page(NamedTuple):
    lines: list[bytes]
    last: int  # the `after` of the next query
    done: bool  # the end of the log was reached; until then even an empty page has a next one


class Store:
    """Only `query` and `latest` may be called from other threads."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with self._failing_to("open"):
            # SQLite gives its WAL and shared memory the mode of this file.
            self._path.touch(0o600)
            self._path.chmod(0o600)
            self._db = sqlite3.connect(os.fsencode(self._path), timeout=1)
            try:
                self._prepare()
                self._last_id = _newest_id(self._db)
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        [version] = self._db.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise Error(
                f"The audit log {self._path} has format {version}, and this ebpf-agent knows only"
                f" format {_VERSION}. Upgrade ebpf-agent, or use another state directory."
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        # A commit survives the daemon's death without an fsync, though not the host's.
        self._db.execute("PRAGMA synchronous = NORMAL")
        if version == 0:
            self._db.executescript(_SCHEMA)

    def append(self, events: list[Event], position: tuple[str, int] | None = None) -> None:
        """Numbers and stores the events, with how far the named ring is consumed: all or none."""
        for number, event in enumerate(events, self._last_id + 1):
            event.id = number
        try:
            with self._db:
                self._db.executemany(
                    "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(_row, events)
                )
                if position:
                    self._db.execute("REPLACE INTO positions VALUES (?, ?)", position)
        except sqlite3.Error as error:
            raise self._failure("write", error) from error
        self._last_id += len(events)

    def position(self, ring: str) -> int:
        """How far the ring was consumed at the last append; 0 if it is unknown."""
        with self._failing_to("read"):
            row = self._db.execute(
                "SELECT position FROM positions WHERE ring = ?", [ring]
            ).fetchone()
        return int(row[0]) if row else 0

    def query(self, filter: Filter, after: int = 0, limit: int = 1000) -> Page:
        """The next matching events after the id `after`, in order."""
        after = _clamped(after)
        conditions = list(_conditions(filter))
        where = "".join(f" AND {condition}" for condition, _ in conditions)
        values = [value for _, values in conditions for value in values]
        with (
            self._failing_to("read"),
            closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as db,
        ):
            newest = _newest_id(db)
            last = max(after, min(newest, after + _PAGE_ROWS))
            rows = db.execute(
                "SELECT id, CAST(line AS BLOB) FROM events"
                f" WHERE id > ? AND id <= ?{where} ORDER BY id",
                [after, last, *values],
            )
            lines, size = [], 0
            for number, line in rows:
                lines.append(line)
                size += len(line)
                if len(lines) >= limit or size >= _PAGE_BYTES:
                    last = number
                    break
            rows.close()
        return Page(lines, last, last >= newest)

    def latest(self, filter: Filter, limit: int) -> list[bytes]:
        """The newest matching events, newest first."""
        conditions = list(_conditions(filter))
        where = "".join(f" AND {condition}" for condition, _ in conditions)
        values = [value for _, values in conditions for value in values]
        with (
            self._failing_to("read"),
            closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as db,
        ):
            rows = db.execute(
                f"SELECT CAST(line AS BLOB) FROM events WHERE 1{where} ORDER BY id DESC LIMIT ?",
                [*values, limit],
            )
            return [line for (line,) in rows]

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _failing_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise self._failure(verb, error) from error

    def _failure(self, verb: str, error: Exception) -> Error:
        cause = error.strerror if isinstance(error, OSError) else error
        return Error(f"Can't {verb} the audit log {self._path}: {cause}.")


def _newest_id(db: sqlite3.Connection) -> int:
    return db.execute("SELECT max(id) FROM events").fetchone()[0] or 0


def _row(event: Event) -> tuple[int | str, ...]:
    # Only int and str, which sqlite3 binds without looking for an adapter.
    family = "\n".join(("", event.agent, event.instance, *event.lineage, *event.ancestors, ""))
    target = event.target
    return (
        event.id,
        event.time,
        -1 if event.owner is None else event.owner,
        family if family.isascii() else _storable(family),
        event.op,
        event.verdict,
        target if target.isascii() else _storable(target),
        to_json(event).decode(),
    )


def _conditions(filter: Filter) -> Iterator[tuple[str, Sequence[int | str]]]:
    if filter.id is not None:
        yield "id = ?", [_clamped(filter.id)]
    if filter.owner is not None:
        yield "owner = ?", [filter.owner]
    if filter.agent:
        yield "instr(family, ?)", [_storable(f"\n{filter.agent}\n")]
    if filter.since is not None:
        yield "time >= ?", [_clamped(filter.since)]
    if filter.until is not None:
        yield "time <= ?", [_clamped(filter.until)]
    for column, choices in ("op", filter.ops), ("verdict", filter.verdicts):
        if choices:
            yield f"{column} IN ({','.join('?' * len(choices))})", [*map(_storable, choices)]
    if filter.target:
        target = _storable(filter.target)
        if "*" in target or "?" in target:
            yield "target GLOB ?", [target.replace("[", "[[]")]
        else:
            yield "target = ?", [target]


# SQLite's text can't hold a surrogate, so each stands as one character of a private-use plane.
_SURROGATE_STAND_INS = {code: code + 0x100000 for code in range(0xD800, 0xE000)}


def _storable(text: str) -> str:
    return text.translate(_SURROGATE_STAND_INS)


def _clamped(number: int) -> int:
    return max(-_MAX_INTEGER, min(number, _MAX_INTEGER))
