"""Removes records, and leaves signed nodes of the hash tree in their place.

It acts only on segments that bear the node's signature, so an edit to the index can't make it
remove something. Its work comes in steps of one segment, between which the ring is read.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator

from ebpf_agent.audit import index, tree
from ebpf_agent.audit.event import read_facts
from ebpf_agent.audit.index import Segment, Share
from ebpf_agent.audit.shares import Quotas
from ebpf_agent.audit.store import Store
from ebpf_agent.audit.tree import Node

_FILL = 0.9  # of the limit, after a pass
_LOOSE_PAGES = 256  # given back to the filesystem in a step


def by_age(store: Store, cutoff: int) -> Iterator[int]:
    """Removes the segments that ended before that time. Yields each step's number of records."""
    for segment in _segments(store, cutoff // 1000):
        yield _thin(store, segment, index.read_shares(segment.shares))


def by_size(store: Store, limit: int) -> Iterator[int]:
    """Likewise for what must go to bring the log under that many bytes."""
    if (used := store.bytes_used()) <= limit:
        return
    usage: Counter[Share] = Counter()
    for segment in _segments(store):
        usage.update(index.read_shares(segment.shares))
        yield 0
    quotas = Quotas(usage, int(usage.total() * _FILL * limit / used))
    for segment in _segments(store):
        shares = index.read_shares(segment.shares)
        doomed = {share for share, size in shares.items() if quotas.take(share, size)}
        yield _thin(store, segment, doomed) if doomed else 0
        if quotas.are_met:
            break
    # Free pages are soon used again, so the file shrinks only if it is well over the limit.
    while True:
        with store.transaction() as db:
            [pages], [size] = (db.execute(f"PRAGMA page_{x}").fetchone() for x in ("count", "size"))
            if pages * size * _FILL <= limit:
                return
            db.executescript(f"PRAGMA incremental_vacuum({_LOOSE_PAGES})")
            if db.execute("PRAGMA page_count").fetchone()[0] == pages:
                return
        yield 0


def _segments(store: Store, before: int = 2**63 - 1) -> Iterator[Segment]:
    """The genuine ones among those that are there now, oldest first."""
    with store.transaction() as db:
        lasts = db.execute("SELECT last FROM segments WHERE latest < ? ORDER BY last", [before])
        keys = lasts.fetchall()
    for key in keys:
        with store.transaction() as db:
            row = db.execute(f"SELECT {index.SEGMENT_ROW} FROM segments WHERE last = ?", key)
            found = row.fetchone()
        if found and store.key.signed("segment", *found):
            yield Segment(*found[:-1])


def _thin(store: Store, segment: Segment, doomed: Collection[Share]) -> int:
    span = first, last = segment.first, segment.last
    with store.transaction() as db:
        earlier = db.execute("SELECT * FROM removed WHERE last = ?", [last]).fetchall()
        if not all(store.key.signed("removed", *row) for row in earlier):
            return 0
        if len(doomed) < len(index.read_shares(segment.shares)):
            gone, kept = _remove_some(db, span, doomed)
        else:
            query = "SELECT id - 1, 1, CAST(hash AS BLOB) FROM events WHERE id BETWEEN ? AND ?"
            gone, kept = db.execute(query, span).fetchall(), []
            db.execute("DELETE FROM events WHERE id BETWEEN ? AND ?", span)
        if kept:
            store.put_segment(index.summarise(*index.read_back(kept), segment))
        else:
            db.execute("DELETE FROM segments WHERE last = ?", [last])
            earlier += [row for row in _neighbours(db, span) if store.key.signed("removed", *row)]
        nodes = list(gone)
        for start, end, packed, _ in earlier:
            db.execute("DELETE FROM removed WHERE last = ?", [end])
            first, last = min(first, start), max(last, end)
            nodes += tree.unpack_nodes(packed)
        row = first, last, tree.pack_nodes(tree.collapse(nodes))
        db.execute(
            "INSERT INTO removed VALUES (?, ?, ?, ?)", [*row, store.key.sign("removed", *row)]
        )
    return len(gone)


def _remove_some(
    db: sqlite3.Connection, span: tuple[int, int], doomed: Collection[Share]
) -> tuple[list[Node], list[bytes]]:
    gone, kept = [], []
    query = "SELECT id, CAST(line AS BLOB) FROM events WHERE id BETWEEN ? AND ? ORDER BY id"
    for number, line in db.execute(query, span):
        if not (facts := read_facts(line)):
            continue
        if index.share_of(facts) in doomed:
            # Not the stored hash: a line that was edited into this share must fail for ever.
            gone.append((number - 1, 1, tree.hash_of(line)))
        else:
            kept.append(line)
    ids = json.dumps([start + 1 for start, _, _ in gone])
    db.execute("DELETE FROM events WHERE id IN (SELECT value FROM json_each(?))", [ids])
    return gone, kept


def _neighbours(db: sqlite3.Connection, span: tuple[int, int]) -> list[tuple[object, ...]]:
    """The rows next to this span of which nothing is left."""
    return db.execute(
        "SELECT * FROM removed WHERE"
        " last IN (?1 - 1, (SELECT min(last) FROM removed WHERE last > ?2))"
        " AND first <= ?2 + 1 AND last NOT IN (SELECT last FROM segments)",
        span,
    ).fetchall()
