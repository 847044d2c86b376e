"""A sensor whose ring is ordinary memory, and records to put in it."""

import mmap
import struct
from types import SimpleNamespace

from ebpf_agent import abi
from ebpf_agent.kernel.ring import Ring


class MemoryRing(Ring):
    """Laid out as the kernel's is. It never wraps."""

    def __init__(self):
        self.fd = -1
        self.load([])

    def load(self, records):
        """Replaces what it holds."""
        data = b"".join(struct.pack("<I4x", len(r)) + r + bytes(-len(r) % 8) for r in records)
        self._size = len(data) + 8
        self._data = bytes(mmap.PAGESIZE) + data
        self._consumer, self._producer = [0], [len(data)]


def sensor():
    counters = abi.Counters()
    return SimpleNamespace(ring=MemoryRing(), origin="memory", counters=counters)


def record(op, target, *, args=b"", program=b"/usr/bin/python3.11", cwd=b"", **fields):
    header = abi.Event(
        op=op,
        args_length=len(args),
        target_length=len(target),
        program_length=len(program),
        cwd_length=len(cwd),
        **{"rule": abi.NO_RULE} | fields,
    )
    return bytes(header) + args + target + program + cwd
