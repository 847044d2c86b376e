"""Checks a log against the node's public key, and against checkpoints that were kept elsewhere."""

import heapq
import sqlite3
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from ebpf_agent.audit import index, schema, tree
from ebpf_agent.audit.index import SHORT_HASH, Segment
from ebpf_agent.audit.signing import statement
from ebpf_agent.audit.tree import Node, Tree
from ebpf_agent.errors import Error, InputError

_UNSIGNED = "the log's head is not signed by this key"
_BOM = b"\xef\xbb\xbf"


class Checkpoint(msgspec.Struct):
    records: int
    peaks: bytes
    signature: bytes


class Report(NamedTuple):
    records: int  # that are there
    removed: int  # by retention


class TamperedError(Error):
    """The first bad record lies from `first` to `last`."""

    def __init__(self, first: int, problem: str, last: int = 0) -> None:
        self.first, self.last = first, max(first, last)
        where = f"Record {first}" if last <= first else f"A record from {first} to {last}"
        super().__init__(f"{where} {problem}.")


def read_key(text: bytes) -> Ed25519PublicKey:
    try:
        key = load_pem_public_key(text.removeprefix(_BOM))
    except ValueError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError("the key is no Ed25519 public key, as `ebpf-agent audit key` prints")
    return key


def read_checkpoints(lines: Iterable[bytes]) -> list[Checkpoint]:
    """Those among these events, which may be a whole export."""
    found = []
    for number, line in enumerate(lines, 1):
        if b'"peaks"' in line and b'"records"' in line and b'"checkpoint"' in line:
            try:
                fields = msgspec.json.decode(line.removeprefix(_BOM), type=dict[str, object])
                if fields.get("op") == "checkpoint":
                    found.append(msgspec.convert(fields, Checkpoint))
            except ValueError as error:
                if b'"args"' not in line:  # an agent's words, in a line that msgspec refuses
                    raise InputError(f"the checkpoint on line {number} is bad: {error}") from None
    if not found:
        raise InputError("no line of the file is a checkpoint, as `audit checkpoint` prints")
    return found


def verify(path: Path, key: Ed25519PublicKey, checkpoints: Sequence[Checkpoint] = ()) -> Report:
    """Raises `TamperedError` for the first bad record."""
    with schema.snapshot(path) as db:
        if (version := schema.version(db, path)) < schema.VERSION:
            raise Error(f"{path} has format {version}, which has no chain until a daemon opens it.")
        log, faults = _Log(db, key, checkpoints), []
        for check in log.check_chain, log.check_index:
            try:
                check()
            except TamperedError as fault:
                faults.append(fault.with_traceback(None))  # which would keep a cursor open
    if faults:
        raise min(faults, key=lambda fault: (fault.last, -fault.first))
    return Report(log.size - log.removed, log.removed)


class _Log:
    def __init__(
        self, db: sqlite3.Connection, key: Ed25519PublicKey, checkpoints: Sequence[Checkpoint]
    ) -> None:
        self._db, self._key = db, key
        self.size = self.removed = 0
        heads = db.execute("SELECT size, peaks, signature FROM head").fetchall()
        self._head = (
            Tree(*heads[0][:2]) if len(heads) == 1 and self._signed("head", *heads[0]) else None
        )
        self._trees = [self._head] if self._head else []
        for each in checkpoints:
            if not self._signed("checkpoint", each.records, each.peaks, each.signature):
                raise Error(f"The checkpoint of {each.records} records was not signed by this key.")
            self._trees.append(Tree(each.records, each.peaks))

    def _signed(self, kind: str, *row: object) -> bool:
        *fields, signature = row
        try:
            self._key.verify(
                signature if isinstance(signature, bytes) else b"", statement(kind, *fields)
            )
        except InvalidSignature:
            return False
        return True

    def check_chain(self) -> None:
        promised: dict[tuple[int, int], set[bytes]] = defaultdict(set)
        for each in self._trees:
            for start, width, digest in each.nodes():
                promised[start, width].add(digest)
        nodes: list[Node] = []
        proven = 0
        for node in heapq.merge(self._leaves(), self._removed_nodes(), key=lambda node: node[0]):
            start, width, digest = node
            if start > self.size:
                cause = "retention did not remove it" if self._head else _UNSIGNED
                raise TamperedError(self.size + 1, f"is missing, and {cause}")
            if start < self.size or (self._head and start + width > self._head.size):
                raise TamperedError(start + 1, "was added")
            if not digest:
                raise TamperedError(start + 1, self._problem(start + 1))
            self.size += width
            nodes.append(node)
            while True:
                start, width, digest = nodes[-1]
                if digests := promised.get((start, width)):
                    if digests != {digest}:
                        problem = "differs from what was signed"
                        raise TamperedError(max(start, proven) + 1, problem, start + width)
                    proven = start + width if start <= proven else proven
                if not tree.join_last(nodes):
                    break
        if (signed := max((each.size for each in self._trees), default=0)) > self.size:
            problem = f"is missing: the log was cut off, and had at least {signed} records"
            raise TamperedError(self.size + 1, problem)
        if not self._head:
            problem = f"may be bad, or later ones cut off: {_UNSIGNED}"
            raise TamperedError(proven + 1, problem, self.size + 1)

    def _leaves(self) -> Iterator[Node]:
        """That of a bad record has no hash."""
        rows = self._db.execute("SELECT id, CAST(line AS BLOB), hash FROM events ORDER BY id")
        for number, line, stored in rows:
            sound = line and tree.hash_of(line) == stored and _starts_as(line, number)
            yield number - 1, 1, stored if sound else b""

    def _problem(self, number: int) -> str:
        query = "SELECT CAST(line AS BLOB) FROM events WHERE id = ?"
        line = self._db.execute(query, [number]).fetchone()[0] or b""
        is_another = line.startswith(b'{"id":') and not _starts_as(line, number)
        return "is out of order: another is in its place" if is_another else "was edited"

    def _removed_nodes(self) -> Iterator[Node]:
        for row in self._db.execute("SELECT * FROM removed ORDER BY last"):
            if self._signed("removed", *row):
                for node in tree.unpack_nodes(row[2]):
                    self.removed += node[1]
                    yield node

    def check_index(self) -> None:
        """A wrong segment would hide records from queries."""
        db, done = self._db, 0
        for row in db.execute(f"SELECT {index.SEGMENT_ROW} FROM segments ORDER BY last"):
            segment = Segment(*row[:-1])
            query = "SELECT id, CAST(line AS BLOB) FROM events WHERE id > ? AND id <= ? ORDER BY id"
            if not self._signed("segment", *row):
                if not self._head:
                    return  # it may be the wrong key, which `check_chain` says
                [first, _] = db.execute(query, [done, 2**63 - 1]).fetchone() or [done + 1, b""]
                problem = "may be hidden from queries: the index was edited"
                raise TamperedError(first, problem, segment.last)
            rows = db.execute(query, [done, segment.last])
            self._check_segment(segment, rows)
            done = segment.last

    def _check_segment(self, segment: Segment, rows: Iterable[tuple[int, bytes]]) -> None:
        ids = (number for (number,) in struct.iter_unpack("<q", segment.ids))
        hashes = dict(zip(ids, struct.iter_unpack(f"{SHORT_HASH}s", segment.hashes), strict=True))
        lines = []
        for number, line in rows:
            if number not in hashes:
                raise TamperedError(number, "is hidden from queries: the index lacks it")
            if not line or not tree.hash_of(line).startswith(hashes[number]):
                raise TamperedError(number, "was edited")
            lines.append(line)
        records, lines, leaves = index.read_back(lines)
        if not records or index.summarise(records, lines, leaves, segment) != segment:
            problem = "may be hidden from queries: the index does not match"
            raise TamperedError(segment.first, problem, segment.last)


def _starts_as(line: bytes, number: int) -> bool:
    return line.startswith(b'{"id":%d,' % number)
