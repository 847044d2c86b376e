"""The log's tables, and how to read the format before them."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ebpf_agent.errors import Error

FILE = "events.db"
VERSION = 2
TABLES = f"""
CREATE TABLE events (
    id   INTEGER PRIMARY KEY,
    line TEXT NOT NULL,  -- the event as JSON
    hash BLOB NOT NULL   -- as tree.hash_of gives it
);
-- The hash tree of all events so far, signed anew with each append.
CREATE TABLE head (size INTEGER NOT NULL, peaks BLOB NOT NULL, signature BLOB NOT NULL);
-- The index.
CREATE TABLE segments (
    first INTEGER NOT NULL, last INTEGER PRIMARY KEY,
    earliest INTEGER NOT NULL, latest INTEGER NOT NULL,
    kinds BLOB NOT NULL, families BLOB NOT NULL, directories BLOB NOT NULL, names BLOB NOT NULL,
    ids BLOB NOT NULL, hashes BLOB NOT NULL, shares BLOB NOT NULL, signature BLOB NOT NULL
);
-- The nodes of the tree that stand for what retention has removed.
CREATE TABLE removed (
    first INTEGER NOT NULL, last INTEGER PRIMARY KEY, nodes BLOB NOT NULL, signature BLOB NOT NULL
);
-- How far each ring has been stored, and each export sent.
CREATE TABLE positions (name TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
"""


def version(db: sqlite3.Connection, path: Path) -> int:
    """0 for a new file."""
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > VERSION:
        raise Error(
            f"The audit log {path} has format {found}, and this ebpf-agent knows only"
            f" format {VERSION}. Upgrade ebpf-agent, or use another state directory."
        )
    return found


@contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """Reads the log as it is now, whatever is written meanwhile."""
    # A copy may lie where SQLite can't make the files that it shares with a writer.
    is_copy = not Path(f"{path}-wal").exists() and not os.access(path.parent, os.W_OK)
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable={is_copy:d}"
    with failing_to("read", path), closing(sqlite3.connect(uri, uri=True)) as db:
        db.execute("PRAGMA cache_size = 32")
        db.execute("BEGIN")
        yield db


@contextmanager
def failing_to(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Error(f"Can't {verb} the audit log {path}: {cause}.") from error


def lines_of_format_1(db: sqlite3.Connection) -> Iterator[bytes]:
    """There, columns held the owner and the ancestors. Ids close up over any missing rows."""
    rows = db.execute("SELECT owner, family, line FROM events ORDER BY id")
    for number, (owner, family, line) in enumerate(rows, 1):
        fields = json.loads(line) | {"id": number}
        if owner >= 0:
            fields["owner"] = owner
        if ancestors := family.split("\n")[3 + len(fields["lineage"]) : -1]:
            fields["ancestors"] = ancestors
        yield json.dumps(fields, separators=(",", ":")).encode()
