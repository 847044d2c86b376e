"""Asks the kernel which process is at the other end of a connection to the relay."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import psutil
from pyroute2.netlink.diag import SS_ESTABLISHED, DiagSocket  # type: ignore[import-untyped]

from ebpf_agent.agents import processes
from ebpf_agent.api import peers
from ebpf_agent.api.backend import Caller
from ebpf_agent.errors import Error

_LOOKS = 3  # a child shares its parent's sockets for a moment, until it execs


@dataclass(frozen=True)
class TcpCaller(Caller):
    """So far only its socket is known. Finding the process costs a walk of /proc."""

    inode: int


class Callers:
    def __init__(self) -> None:
        # One thread for each kind of search, however many callers there are.
        self._diagnosing, self._walking = asyncio.Lock(), asyncio.Lock()

    async def identify(self, connection: socket.socket) -> Caller:
        """Raises OSError if the peer has gone. Close the pidfd later, if there is one."""
        if connection.family == socket.AF_UNIX:
            return peers.identify(connection)
        async with self._diagnosing:
            return await asyncio.to_thread(_far_socket, connection)

    @asynccontextmanager
    async def process(self, caller: Caller) -> AsyncIterator[Caller]:
        """The one live process behind the connection, or an `Error` that says why there is none."""
        with ExitStack() as stack:
            if isinstance(caller, TcpCaller):
                pid = await self._sole_holder(caller)
                try:
                    pidfd = stack.enter_context(processes.held(pid))
                    # Asked again with the pidfd open, in case the pid was recycled.
                    holds, uids = _holds(pid, caller.inode), psutil.Process(pid).uids()
                except ProcessLookupError, psutil.NoSuchProcess:
                    holds = False
                if not holds or caller.uid not in uids:
                    raise Error("its socket has changed hands")
                caller = Caller(pid, caller.uid, pidfd)
            if peers.has_exited(caller):
                raise Error("the process that connected has exited")
            yield caller

    async def _sole_holder(self, caller: TcpCaller) -> int:
        if not caller.inode:
            raise Error("its socket is outside the daemon's network namespace")
        for _ in range(_LOOKS):
            async with self._walking:
                holders = await asyncio.to_thread(_holders, caller.inode)
            if len(holders) == 1:
                return holders[0]
            await asyncio.sleep(0.05)
        raise Error(f"{len(holders)} processes hold its socket")


def _far_socket(connection: socket.socket) -> TcpCaller:
    found = list(_sockets_between(connection.getpeername(), connection.getsockname()))
    connection.getpeername()  # Fails after a reset, when those could be another connection's.
    uid, inode = found[0] if len(found) == 1 else (-1, 0)
    return TcpCaller(pid=0, uid=uid, pidfd=-1, inode=inode)


def _sockets_between(
    source: tuple[str, int], destination: tuple[str, int]
) -> Iterator[tuple[int, int]]:
    ends = _unmapped(source[0]), _unmapped(destination[0])
    with DiagSocket() as diagnosis:
        for family in socket.AF_INET, socket.AF_INET6:  # the second can speak IPv4 too
            for each in diagnosis.get_sock_stats(
                family, 1 << SS_ESTABLISHED, sport=source[1], dport=destination[1]
            ):
                if (_unmapped(each["idiag_src"]), _unmapped(each["idiag_dst"])) == ends:
                    yield each["idiag_uid"], each["idiag_inode"]


def _unmapped(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def _holders(inode: int) -> list[int]:
    return [pid for pid in psutil.pids() if _holds(pid, inode)]


def _holds(pid: int, inode: int) -> bool:
    link = f"socket:[{inode}]"
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                if os.readlink(entry) == link:  # noqa: PTH115 - a Path would triple the cost
                    return True
    return False
