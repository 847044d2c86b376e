"""The kernel's ring of events, read in place and in batches."""

import mmap
import struct
from typing import Protocol

from ebpf_agent.kernel.libbpf import Map

_HEADER = struct.Struct("<I4x")
_BUSY = 1 << 31
_DISCARDED = 1 << 30


class Records(Protocol):
    """A ring, or what stands in for one."""

    fd: int  # readable when there may be records

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    def read(self, most: int) -> tuple[list[bytes], int]: ...

    def consume(self, position: int) -> None: ...


class Ring:
    """Positions count bytes since the ring was made. A record keeps its place until `consume`, so
    one that was read but not yet stored survives the daemon."""

    def __init__(self, ring: Map, size: int) -> None:
        self.fd = ring.fd
        self._size = size
        page = mmap.PAGESIZE
        self._consumer = memoryview(mmap.mmap(ring.fd, page)).cast("Q")
        # The producer's page, then the data twice over, so that no record wraps.
        self._data = mmap.mmap(ring.fd, page + 2 * size, prot=mmap.PROT_READ, offset=page)
        self._producer = memoryview(self._data).cast("Q")

    @property
    def start(self) -> int:
        return self._consumer[0]

    @property
    def end(self) -> int:
        return self._producer[0]

    def read(self, most: int) -> tuple[list[bytes], int]:
        """The records in about the next `most` bytes, and the position after them."""
        records = []
        data, position = self._data, self.start
        end = min(self.end, position + most)
        while position < end:
            at = mmap.PAGESIZE + position % self._size
            (length,) = _HEADER.unpack_from(data, at)
            if length & _BUSY:
                break
            if not length & _DISCARDED:
                records.append(data[at + 8 : at + 8 + length])
            position += (length & ~_DISCARDED) + 15 & ~7
        return records, position

    def consume(self, position: int) -> None:
        self._consumer[0] = position
