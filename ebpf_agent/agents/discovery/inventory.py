"""Every finding, in a small SQLite file that outlasts the daemon."""

import json
import logging
import os
import sqlite3
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ebpf_agent.agents.discovery.findings import Finding
from ebpf_agent.errors import Error

MAX_FINDINGS = 10_000

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = 64;
CREATE TABLE IF NOT EXISTS findings (
    instance  TEXT PRIMARY KEY,
    uid       INTEGER NOT NULL,
    last_seen REAL NOT NULL,
    likeness  TEXT,          -- what the ended runs of one client have in common
    line      TEXT NOT NULL  -- the finding as JSON
);
CREATE INDEX IF NOT EXISTS by_likeness ON findings (likeness);
"""
_TRIM_EVERY = 100  # findings that end

log = logging.getLogger(__name__)


class Inventory:
    def __init__(self, path: Path, limit: int = MAX_FINDINGS) -> None:
        self._path, self._limit = path, limit
        self._ended = 0
        self._failing = False
        try:
            path.touch(0o600)
            self._db = sqlite3.connect(os.fsencode(path), timeout=1)
            self._db.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise Error(f"Can't open the inventory {path}: {error}. Move it away.") from error

    def get(self, instance: str) -> Finding | None:
        return next(iter(self._select("instance = ?", instance)), None)

    def since(self, time: datetime, owner: int | None) -> list[Finding]:
        """Oldest first. None of them is marked as running."""
        found = self._select("last_seen >= ? AND uid = coalesce(?, uid)", time.timestamp(), owner)
        return sorted(found, key=lambda finding: finding.first_seen)

    def put(self, finding: Finding) -> None:
        self._write(finding, None)

    def end(self, finding: Finding) -> None:
        """Repeats fold into one entry, so that a cron job with curl can't crowd out the agents."""
        likeness = None
        if finding.state == "client":
            likeness = json.dumps([finding.id, finding.uid, finding.workload, finding.evidence])
            for earlier in self._select("likeness = ?", likeness):
                runs = earlier.runs + finding.runs
                finding = replace(finding, first_seen=earlier.first_seen, runs=runs)
        self._write(finding, likeness, trim=self._ended % _TRIM_EVERY == 0)
        self._ended += 1

    def _write(self, finding: Finding, likeness: str | None, *, trim: bool = False) -> None:
        line = json.dumps(msgspec.to_builtins(replace(finding, running=False)))
        row = finding.instance, finding.uid, finding.last_seen.timestamp(), likeness, line
        try:
            with self._db:
                self._db.execute("DELETE FROM findings WHERE likeness = ?", [likeness])
                self._db.execute("REPLACE INTO findings VALUES (?, ?, ?, ?, ?)", row)
                if trim:  # clients go first
                    self._db.execute(
                        "DELETE FROM findings WHERE instance IN (SELECT instance FROM findings"
                        " ORDER BY likeness IS NULL DESC, last_seen DESC LIMIT -1 OFFSET ?)",
                        [self._limit],
                    )
            self._failing = False
        except sqlite3.Error as error:
            self._complain(error)

    def _select(self, condition: str, *values: object) -> list[Finding]:
        try:
            rows = self._db.execute(f"SELECT line FROM findings WHERE {condition}", values)
            return [msgspec.convert(json.loads(line), Finding) for (line,) in rows]
        except sqlite3.Error as error:
            self._complain(error)
            return []

    def _complain(self, error: sqlite3.Error) -> None:
        """Agents are still to be found and governed, and the audit log has each finding too."""
        if not self._failing:
            log.error("Can't use the inventory %s: %s.", self._path, error)
        self._failing = True
