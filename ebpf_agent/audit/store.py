"""The audit log on disk: one SQLite file, with one writer and any number of readers."""

import math
import os
import sqlite3
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import batched, islice
from pathlib import Path

from ebpf_agent.audit import index, query, schema, tree
from ebpf_agent.audit.event import Event, to_lines
from ebpf_agent.audit.index import Draft, Segment
from ebpf_agent.audit.query import Filter, Page
from ebpf_agent.audit.signing import PUBLIC_KEY, Key
from ebpf_agent.audit.tree import HASH_SIZE, Tree
from ebpf_agent.errors import Error

__all__ = ["Filter", "Page", "Store"]

_ROWS_AT_ONCE = (64, 8, 1)
_REPLACED = "The log was missing or replaced, though its key was there. It begins anew."
_TAMPERED = "The end of the log was changed while no daemon had it. Run `ebpf-agent audit verify`."


class Store:
    """Only `query` and `latest` may be called from other threads. The key lies beside the file."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.warning = ""  # what was amiss at the start
        with schema.failing_to("open", self._path):
            # SQLite gives its WAL and shared memory the mode of this file.
            self._path.touch(0o600)
            self._path.chmod(0o600)
            self.key = Key(self._path.parent)
            self._db = sqlite3.connect(os.fsencode(self._path), timeout=1)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        db, version = self._db, schema.version(self._db, self._path)
        self._tree, self._draft = Tree(), Draft()
        self._finished: list[Segment] = []  # to be stored with the next append
        if version == 0:
            db.execute("PRAGMA page_size = 8192")
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA journal_size_limit = 16777216")
        db.execute("PRAGMA cache_size = 64")  # pages; appends seldom return to one
        db.execute("PRAGMA secure_delete = FAST")
        # A commit survives the daemon's death without an fsync, though not the host's.
        db.execute("PRAGMA synchronous = NORMAL")
        if version < schema.VERSION:
            if (self._path.parent / PUBLIC_KEY).exists():
                self.warning = _REPLACED
            self._create(migrating=version == 1)
        else:
            self._resume()
        self.key.publish()

    def _create(self, migrating: bool) -> None:
        with self._db as db, schema.snapshot(self._path) as old:
            drop = "DROP TABLE events; DROP TABLE positions;" if migrating else ""
            # The other connection sees the old tables until this transaction ends.
            db.executescript(f"BEGIN; {drop} {schema.TABLES}")
            db.execute("INSERT INTO head VALUES (0, x'', ?)", [self.key.sign("head", *Tree())])
            if migrating:
                positions = old.execute("SELECT * FROM positions")
                db.executemany("INSERT INTO positions VALUES (?, ?)", positions)
                for batch in batched(schema.lines_of_format_1(old), 1000, strict=False):
                    self._tree = self._insert(batch, tree.leaves(batch))
                    self._index(*index.read_back(batch))
                    self._store_finished()
                    self._finished.clear()

    def _resume(self) -> None:
        db = self._db
        heads = db.execute("SELECT size, peaks, signature FROM head").fetchall()
        [newest] = db.execute("SELECT ifnull(max(id), 0) FROM events").fetchone()
        [removed] = db.execute("SELECT ifnull(max(last), 0) FROM removed").fetchone()
        if len(heads) == 1 and self.key.signed("head", *heads[0]) and heads[0][0] >= newest:
            self._tree = Tree(*heads[0][:2])
            self.warning = _TAMPERED if self._tree.size > max(newest, removed) else ""
        else:
            # To sign what is there would vouch for it.
            self._tree, self.warning = tree.broken(max(newest, removed, 1)), _TAMPERED
        rows = db.execute(
            "SELECT CAST(line AS BLOB) FROM events"
            " WHERE id > (SELECT ifnull(max(last), 0) FROM segments) ORDER BY id"
        )
        while batch := rows.fetchmany(1000):
            self._index(*index.read_back(line for (line,) in batch))

    # Writing

    @property
    def size(self) -> int:
        """The id of the newest record."""
        return self._tree.size

    def append(self, events: list[Event], position: tuple[str, int] | None = None) -> None:
        """Numbers and stores the events, with how far the named ring or export is: all or none."""
        for number, event in enumerate(events, self.size + 1):
            event.id = number
        lines = to_lines(events)
        hashes = tree.leaves(lines)
        with self.transaction() as db:
            grown = self._insert(lines, hashes) if lines else self._tree
            self._store_finished()
            if position:
                db.execute("REPLACE INTO positions VALUES (?, ?)", position)
        self._tree = grown
        self._finished.clear()
        self._index(events, lines, hashes)

    def _insert(self, lines: Sequence[bytes], hashes: bytes) -> Tree:
        texts, done = list(map(bytes.decode, lines)), 0
        for rows in _ROWS_AT_ONCE:
            while len(texts) - done >= rows:
                # Unlike bytes, sqlite3 binds a bytearray without looking for an adapter.
                joined = bytearray(hashes[done * HASH_SIZE : (done + rows) * HASH_SIZE])
                values = [self.size + done, joined, *texts[done : done + rows]]
                self._db.execute(_insertion(rows), values)
                done += rows
        grown = self._tree.extended(hashes)
        self._db.execute(
            "REPLACE INTO head (rowid, size, peaks, signature) VALUES (1, ?, ?, ?)",
            [*grown, self.key.sign("head", *grown)],
        )
        return grown

    def _index(self, records: index.Records, lines: Sequence[bytes], hashes: bytes) -> None:
        while records:
            room = self._draft.room
            self._draft.add(records[:room], lines[:room], hashes[: room * HASH_SIZE])
            records, lines, hashes = records[room:], lines[room:], hashes[room * HASH_SIZE :]
            if not self._draft.room:
                self._finish_draft()

    def _finish_draft(self) -> None:
        self._finished.append(self._draft.finish())
        self._draft = Draft()

    def _store_finished(self) -> None:
        for segment in self._finished:
            self.put_segment(segment)

    def put_segment(self, segment: Segment) -> None:
        """Within a transaction."""
        self._db.execute(
            f"REPLACE INTO segments ({index.SEGMENT_ROW}) VALUES ({'?, ' * len(segment)}?)",
            [*segment, self.key.sign("segment", *segment)],
        )

    def index_before(self, time: float) -> None:
        """Puts every record older than that in a segment, which is where retention finds it."""
        if self._draft.ids and min(self._draft.times) < time:
            self._finish_draft()
        if self._finished:
            self.append([])

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with schema.failing_to("write", self._path), self._db:
            yield self._db

    def checkpoint(self) -> dict[str, object]:
        """A signed statement of all records so far, which are first made to outlast the host."""
        with schema.failing_to("write", self._path):
            wal = os.open(f"{self._path}-wal", os.O_RDONLY)
            try:
                os.fsync(wal)
            finally:
                os.close(wal)
        return {
            "records": self.size,
            "peaks": b64encode(self._tree.peaks).decode(),
            "key": b64encode(self.key.public).decode(),
            "signature": b64encode(self.key.sign("checkpoint", *self._tree)).decode(),
        }

    # Reading

    def position(self, name: str) -> int:
        """How far the ring or export was at the last append; 0 if it is unknown."""
        with schema.failing_to("read", self._path):
            rows = self._db.execute("SELECT position FROM positions WHERE name = ?", [name])
            return int((rows.fetchone() or [0])[0])

    def bytes_used(self) -> int:
        with schema.failing_to("read", self._path):
            pages, free, size = (
                int(self._db.execute(f"PRAGMA {name}").fetchone()[0])
                for name in ("page_count", "freelist_count", "page_size")
            )
        return (pages - free) * size

    def query(self, filter: Filter, after: int = 0, limit: int = 1000) -> Page:
        """The next matching events after the id `after`, in order."""
        with schema.snapshot(self._path) as db:
            return query.page(db, filter, after, limit)

    def latest(self, filter: Filter, limit: int) -> list[bytes]:
        """The newest matching events, newest first."""
        with schema.snapshot(self._path) as db:
            return list(islice(query.newest_first(db, filter), limit))

    def close(self) -> None:
        with suppress(Error):
            self.index_before(math.inf)
        # The last connection removes the shared memory, for which a full disk would have no room at
        # the next start. One that can only read leaves it.
        with suppress(Error), closing(self._db), schema.failing_to("close", self._path):
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            with schema.snapshot(self._path) as last:
                last.execute("SELECT size FROM head")
                self._db.close()


@cache
def _insertion(rows: int) -> str:
    """Takes the id before the first, the joined hashes, and the lines."""
    values = (
        f"(?1 + {row + 1}, ?{row + 3}, substr(?2, {row * HASH_SIZE + 1}, {HASH_SIZE}))"
        for row in range(rows)
    )
    # With OR FAIL, SQLite keeps no journal to undo this one statement.
    return f"INSERT OR FAIL INTO events VALUES {', '.join(values)}"
