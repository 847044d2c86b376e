"""The hash tree over the log's lines.

Each line is a leaf, and every four aligned nodes of one width have a parent: the hash of their
hashes. Unlike in a linear chain, a few nodes can stand in for any run of lines that retention has
removed, and the lines on both sides stay bound to every later signature.
"""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import NamedTuple

import msgspec

HASH_SIZE = 32
_CHILDREN = 4
_FAMILY_SIZE = _CHILDREN * HASH_SIZE

Node = tuple[int, int, bytes]  # how many records precede it, how many it covers, and its hash
pack_nodes = msgspec.msgpack.encode
unpack_nodes = msgspec.msgpack.Decoder(list[Node]).decode


class Tree(NamedTuple):
    size: int = 0
    peaks: bytes = b""  # the hashes of the nodes that have no parent yet, oldest first

    def extended(self, hashes: bytes) -> Tree:
        """With these joined hashes added."""
        older, newer, size, row = self.peaks, b"", self.size, hashes
        while row:
            size, waiting = divmod(size, _CHILDREN)
            split = len(older) - waiting * HASH_SIZE
            older, row = older[:split], older[split:] + row
            whole = len(row) - len(row) % _FAMILY_SIZE
            newer = row[whole:] + newer
            starts = range(0, whole, _FAMILY_SIZE)
            row = b"".join([hash_of(row[at : at + _FAMILY_SIZE]) for at in starts])
        return Tree(self.size + len(hashes) // HASH_SIZE, older + newer)

    def nodes(self) -> Iterator[Node]:
        start = at = 0
        width = _CHILDREN ** self.size.bit_length()
        while start < self.size:
            while start + width > self.size:
                width //= _CHILDREN
            yield start, width, self.peaks[at : at + HASH_SIZE]
            start, at = start + width, at + HASH_SIZE


def hash_of(data: bytes) -> bytes:
    """Half of BLAKE2b-512, which takes half the instructions of SHA-256."""
    return blake2b(data).digest()[:HASH_SIZE]


def leaves(lines: Iterable[bytes]) -> bytes:
    return b"".join([hash_of(line) for line in lines])


def broken(size: int) -> Tree:
    """A tree that can grow, but that no lines have."""
    return Tree(size, bytes(HASH_SIZE * len(list(Tree(size).nodes()))))


def join_last(nodes: list[Node]) -> bool:
    """Replaces the last four of these ordered nodes with their parent, if they have one."""
    start, width, _ = nodes[-1]
    end, whole = start + width, width * _CHILDREN
    if end % whole or len(nodes) < _CHILDREN:
        return False
    a, b, c, d = nodes[-_CHILDREN:]
    if a[0] != end - whole or not a[1] == b[1] == c[1] == width:
        return False
    nodes[-_CHILDREN:] = [(a[0], whole, hash_of(a[2] + b[2] + c[2] + d[2]))]
    return True


def collapse(nodes: Iterable[Node]) -> list[Node]:
    """The fewest nodes that cover the same records."""
    fewest: list[Node] = []
    for node in sorted(nodes):
        fewest.append(node)
        while join_last(fewest):
            pass
    return fewest
