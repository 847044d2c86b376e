"""From the traces of bpf/bcc.h, which explains every field, to the operations that rules name."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from ctypes import Structure, c_uint16, c_uint32, sizeof
from enum import IntEnum, IntFlag
from ipaddress import IPv4Address, IPv6Address
from itertools import pairwise
from typing import NamedTuple

from ebpf_agent import abi
from ebpf_agent.abi import Op


class TraceKind(IntEnum):
    NONE = 0
    CALLER = 1
    EXEC = 2
    SCRIPT = 3
    OPEN = 4
    WRITE = 5
    RENAME = 6
    LINK = 7
    CONNECT = 8
    SEND = 9
    BIND = 10
    LISTEN = 11
    RAW_SOCKET = 12
    KERNEL = 13
    MOUNT = 14
    IO_URING = 15
    COMPAT = 16


class Trait(IntFlag):
    READS = 1
    WRITES = 2
    FOLLOWS = 4
    EXCHANGES = 8
    DATAGRAM = 16
    USERS_PROGRAM = 32


class Trace(Structure):
    _fields_ = (
        ("event", abi.Event),
        ("link", abi.LinkKey),
        ("address", abi.Address),
        ("port", c_uint16),
        ("family", c_uint16),
        ("kind", c_uint16),
        ("traits", c_uint16),
        ("ends", c_uint16 * 6),
        ("pad", c_uint32),
    )


class Pieces(NamedTuple):
    program: bytes
    start: bytes
    name: bytes
    other_start: bytes
    other_name: bytes
    data: bytes


class Endpoint(NamedTuple):
    address: IPv4Address | IPv6Address
    port: int

    def __str__(self) -> str:
        return f"{self.address if self.address.version == 4 else f'[{self.address}]'}:{self.port}"


class Operation(NamedTuple):
    op: Op
    target: str | Endpoint
    args: tuple[str, ...] = ()  # with the program's own name
    cwd: str = ""
    invoked: str | None = None
    file: tuple[int, int] | None = None  # its device and inode
    new_name: str | None = None  # it only counts as done if this name would escape the rule


class Unseen(NamedTuple):
    """Something that may hide operations."""

    what: str


# The real path of a name, given where its lookup starts and whether a last symlink is followed.
Resolve = Callable[[str, str, bool], str | None]

_UNSEEN = {
    TraceKind.MOUNT: Unseen("made a mount, which can give files names that no rule knows"),
    TraceKind.IO_URING: Unseen("set up io_uring, whose operations are not seen"),
    TraceKind.COMPAT: Unseen("made 32-bit system calls, which are not seen"),
}
_NAMELESS = Unseen("used a file's name that can't be followed afterwards, such as one in /proc")
_UNNAMED = {
    TraceKind.RAW_SOCKET: Operation(Op.RAW_SOCKET, "raw socket"),
    TraceKind.KERNEL: Operation(Op.KERNEL, "kernel code"),
}


def parse(record: bytes) -> tuple[Trace, Pieces]:
    trace, text = Trace.from_buffer_copy(record), record[sizeof(Trace) :]
    ends = [0]
    for end in trace.ends:
        ends.append(max(end, ends[-1]))
    return trace, Pieces(*(text[start:end] for start, end in pairwise(ends)))


def path_of(piece: bytes) -> str:
    return "/" + os.fsdecode(b"/".join(reversed(piece.split(b"\0")[:-1])))


def operations(trace: Trace, pieces: Pieces, resolve: Resolve) -> Iterator[Operation | Unseen]:
    match kind := TraceKind(trace.kind):
        case TraceKind.OPEN:
            file = trace.link.device, trace.link.inode
            for op, trait in (Op.WRITE, Trait.WRITES), (Op.READ, Trait.READS):
                if trace.traits & trait.value:
                    yield Operation(op, path_of(pieces.start), file=file)
        case TraceKind.EXEC | TraceKind.SCRIPT:
            yield from _programs(trace, pieces, resolve)
        case TraceKind.WRITE | TraceKind.RENAME | TraceKind.LINK:
            yield from _changes(trace, pieces, resolve)
        case TraceKind.LISTEN:
            packed = bytes(trace.address)[: 4 if trace.family == socket.AF_INET else 16]
            yield Operation(Op.LISTEN, Endpoint(_address(packed), trace.port))
        case TraceKind.CONNECT | TraceKind.SEND | TraceKind.BIND:
            if trace.family == socket.AF_UNIX:
                yield from _unix_socket(trace, pieces, resolve)
            else:
                yield from _peer(trace, pieces.data)
        case _:
            yield _UNNAMED.get(kind) or _UNSEEN[kind]


def _text(piece: bytes) -> str:
    return os.fsdecode(piece.partition(b"\0")[0])


def _programs(trace: Trace, pieces: Pieces, resolve: Resolve) -> Iterator[Operation | Unseen]:
    args = tuple(os.fsdecode(pieces.data).removesuffix("\0").split("\0"))
    cwd, name = path_of(pieces.other_start), _text(pieces.other_name)
    invoked = os.path.normpath(os.path.join(cwd, name))  # noqa: PTH118
    if trace.kind == TraceKind.SCRIPT:
        own = args[args.index(name, 1) :] if name in args[1:] else args
        script = resolve(cwd, name, True)
        yield Operation(Op.EXEC, script, own, cwd, invoked) if script else _NAMELESS
        invoked = os.path.normpath(os.path.join(cwd, args[0]))  # noqa: PTH118
    file = trace.link.device, trace.link.inode
    yield Operation(Op.EXEC, path_of(pieces.start), args, cwd, invoked, file)


def _changes(trace: Trace, pieces: Pieces, resolve: Resolve) -> Iterator[Operation | Unseen]:
    old = resolve(path_of(pieces.start), _text(pieces.name), bool(trace.traits & Trait.FOLLOWS))
    if trace.kind == TraceKind.WRITE:
        yield Operation(Op.WRITE, old) if old else _NAMELESS
        return
    new = resolve(path_of(pieces.other_start), _text(pieces.other_name), False)
    yield Operation(Op.WRITE, new) if new else _NAMELESS
    if not (old and new):
        yield _NAMELESS
        return
    yield Operation(Op.WRITE, old, new_name=new if trace.kind == TraceKind.LINK else None)
    yield Operation(Op.READ, old, new_name=new)
    if trace.traits & Trait.EXCHANGES:
        yield Operation(Op.READ, new, new_name=old)


def _unix_socket(trace: Trace, pieces: Pieces, resolve: Resolve) -> Iterator[Operation | Unseen]:
    binds, name = trace.kind == TraceKind.BIND, pieces.data[2:]
    if name.startswith(b"\0"):
        target: str | None = os.fsdecode(name.replace(b"\0", b"@"))
    elif not name or not any(pieces.data[:2]):  # the kernel chose a name, or it hung up
        return
    elif (target := resolve(path_of(pieces.start), _text(name), not binds)) and binds:
        yield Operation(Op.WRITE, target)
    if not (binds and trace.traits & Trait.DATAGRAM):
        op = Op.UNIX_LISTEN if binds else Op.UNIX_CONNECT
        yield Operation(op, target) if target else _NAMELESS


def _peer(trace: Trace, sockaddr: bytes) -> Iterator[Operation]:
    sockaddr = sockaddr.ljust(24, b"\0")
    family, port = int.from_bytes(sockaddr[:2], sys.byteorder), int.from_bytes(sockaddr[2:4])
    # To connect(), AF_UNSPEC means to hang up; elsewhere it means the socket's own family.
    if not family and trace.kind != TraceKind.CONNECT:
        family = trace.family
    if family not in (socket.AF_INET, socket.AF_INET6):
        return
    address = _address(sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24])
    if trace.kind == TraceKind.BIND:
        if port and trace.traits & Trait.DATAGRAM:
            yield Operation(Op.LISTEN, Endpoint(address, port))
    elif port or trace.kind == TraceKind.SEND:  # libc connects to port 0 just to ask for a route
        if address.is_unspecified:
            address = IPv4Address("127.0.0.1") if address.version == 4 else IPv6Address("::1")
        yield Operation(Op.CONNECT, Endpoint(address, port))


def _address(packed: bytes) -> IPv4Address | IPv6Address:
    if len(packed) == 4:
        return IPv4Address(packed)
    return IPv6Address(packed).ipv4_mapped or IPv6Address(packed)
