"""Has bcc attach the programs, and then uses their maps and perf buffers with no library."""

import ctypes
import heapq
import mmap
import os
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ctypes import addressof, c_uint32, c_uint64
from pathlib import Path

from ebpf_agent import syscalls
from ebpf_agent.errors import Error
from ebpf_agent.kernel.libbpf import Data, Handle

PYTHON = "/usr/bin/python3"
SYSTEM_CALLS = {"x86_64": (321, 298), "aarch64": (280, 241)}  # bpf and perf_event_open

_MAPS = "tags", "forks", "losses", "traces"
_LOOKUP, _UPDATE, _DELETE, _NEXT_KEY = 1, 2, 3, 4
# A perf_event_attr: every software event of the kind BPF_OUTPUT is a raw sample, and wakes us.
_OUTPUT_EVENT = struct.pack("=2I5Q2IQ", 1, 64, 10, 1, 1 << 10, 0, 0, 1, 0, 0)
_CLOSE_ON_EXEC = 8
_HEAD, _TAIL = 128, 129  # words of a buffer's first page
_HEADER = struct.Struct("=I2xH")
_SAMPLE, _SAMPLE_AT = 9, 12
_TIME = struct.Struct("=Q")
_ALL_BUFFERS, _LEAST_BUFFER = 8 << 20, 512 << 10  # bytes


def _call(which: int, *arguments: int) -> int:
    return syscalls.call(SYSTEM_CALLS[os.uname().machine][which], *arguments)


class Table(Handle):
    """A map whose keys are 32-bit numbers."""

    def _command(self, command: int, key: int | None, value: Data | None = None) -> bool:
        held = c_uint32(key or 0)
        pointers = 0 if key is None else addressof(held), 0 if value is None else addressof(value)
        request = (c_uint64 * 4)(self.fd, *pointers)
        try:
            _call(0, command, addressof(request), ctypes.sizeof(request))
        except FileNotFoundError:
            return False
        return True

    def get[Value: Data](self, key: int, kind: type[Value]) -> Value | None:
        value = kind()
        return value if self._command(_LOOKUP, key, value) else None

    def count(self, key: int) -> int:
        self._command(_LOOKUP, key, value := c_uint64())
        return value.value

    def set(self, key: int, value: Data) -> None:
        self._command(_UPDATE, key, value)

    def discard(self, key: int) -> None:
        self._command(_DELETE, key)

    def keys(self) -> list[int]:
        found, last, key = {}, None, c_uint32()
        while self._command(_NEXT_KEY, last, key):  # it starts again if `last` has gone
            last = key.value
            found[last] = True
        return list(found)


class _Buffer:
    """One CPU's records."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd, self._size = fd, size
        self._memory = mmap.mmap(fd, mmap.PAGESIZE + size)
        self.words = memoryview(self._memory).cast("Q")

    def take(self, until: int) -> Iterator[tuple[int, bytes]]:
        """With their times. Each is consumed when the next is asked for."""
        while (tail := self.words[_TAIL]) < self.words[_HEAD]:
            kind, length = _HEADER.unpack(self._slice(tail, _HEADER.size))
            if kind == _SAMPLE:
                record = self._slice(tail + _SAMPLE_AT, length - _SAMPLE_AT)
                if (when := _TIME.unpack_from(record)[0]) > until:
                    return
                yield when, record
            self.words[_TAIL] = tail + length

    def _slice(self, position: int, length: int) -> bytes:
        at = mmap.PAGESIZE + position % self._size
        first = self._memory[at : at + length]
        return first + self._memory[mmap.PAGESIZE : mmap.PAGESIZE + length - len(first)]


class Probes:
    """They stay attached until the stack closes."""

    def __init__(self, stack: ExitStack) -> None:
        cpus = _cpus("possible")[-1] + 1
        tables = [stack.enter_context(Table(fd)) for fd in _attach(cpus)]
        self.tags, self.forks, self.losses, traces, *links = tables
        self.hooks = len(links)
        size = max(_LEAST_BUFFER, _ALL_BUFFERS >> (cpus - 1).bit_length())
        self._buffers = []
        event = ctypes.create_string_buffer(_OUTPUT_EVENT)
        try:
            for cpu in _cpus("online"):
                fd = _call(1, addressof(event), -1, cpu, -1, _CLOSE_ON_EXEC)
                stack.callback(os.close, fd)
                self._buffers.append(_Buffer(fd, size))
                traces.set(cpu, c_uint32(fd))
        except OSError as error:
            raise Error(
                f"can't make a perf buffer: {error.strerror}. Allow perf_event_open, and grant "
                "CAP_IPC_LOCK or raise the limit on locked memory."
            ) from error
        self.descriptors = [buffer.fd for buffer in self._buffers]

    @property
    def taken(self) -> int:
        return sum(buffer.words[_TAIL] for buffer in self._buffers)

    @property
    def written(self) -> int:
        return sum(buffer.words[_HEAD] for buffer in self._buffers)

    def take(self, most: int) -> list[bytes]:
        """About so many bytes of records, oldest first. Those from now on stay, as what led to one
        could be in a buffer that was looked at too early."""
        now, records = time.monotonic_ns(), []
        for _, record in heapq.merge(*(buffer.take(now) for buffer in self._buffers)):
            if most <= 0:
                break
            records.append(record)
            most -= len(record)
        return records


def _attach(cpus: int) -> list[int]:
    command = [PYTHON, "-I", str(Path(__file__).with_name("attach.py")), str(cpus), *_MAPS]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        done = subprocess.run(
            command, stdin=theirs.fileno(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        ours.setblocking(False)
        with suppress(BlockingIOError):
            descriptors = socket.recv_fds(ours, 1, 64)[1]
            for fd in descriptors:
                os.set_inheritable(fd, False)
            return descriptors
    # Leaves out the traceback and the quoted source, which are indented.
    lines = done.stdout.decode(errors="replace").splitlines()
    said = [line for line in lines if line and not line.startswith((" ", "Traceback"))]
    raise Error(
        f"bcc could not load the sensor ({' / '.join(said[-6:])}). "
        f"It needs the headers of Linux {os.uname().release}."
    )


def _cpus(which: str) -> list[int]:
    spans = Path("/sys/devices/system/cpu", which).read_text().split(",")
    ends = (span.split("-") for span in spans)
    return [cpu for each in ends for cpu in range(int(each[0]), int(each[-1]) + 1)]
