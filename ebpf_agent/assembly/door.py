"""The socket on which the relay listens."""

import asyncio
import ipaddress
import logging
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ebpf_agent.api.listener import CONNECTIONS_FOR_ROOT, Handler
from ebpf_agent.assembly.callers import Callers
from ebpf_agent.errors import Error, InputError
from ebpf_agent.waiting import readable

CONNECTIONS_PER_USER = 256
_UNIDENTIFIED = 16  # connections at once; the rest wait in the kernel's backlog

log = logging.getLogger(__name__)


class Door:
    """It outlasts a change of gateway, so that the port is never free for another to take."""

    def __init__(self, address: str) -> None:
        self._path = Path(address.removeprefix("unix:")) if address.startswith("unix:") else None
        try:
            self._listener = _listen_at(self._path) if self._path else _listen_on(address)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise Error(f"the relay can't listen on {address}: {cause}") from None
        self._listener.setblocking(False)
        self._open = Counter[int]()  # connections, by uid

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        self._listener.close()

    async def run(self, callers: Callers, handler: Handler) -> None:
        room = asyncio.Semaphore(_UNIDENTIFIED)
        async with asyncio.TaskGroup() as tasks:
            while True:
                await room.acquire()
                try:
                    connection = await self._accept()
                except OSError as error:
                    log.warning("the relay can't accept a connection: %s", error)
                    room.release()
                    await asyncio.sleep(1)
                else:
                    tasks.create_task(self._serve(connection, room, callers, handler))

    async def _accept(self) -> socket.socket:
        """Unlike `sock_accept`, it leaves the connection for the next relay if it is cancelled."""
        await readable(self._listener)
        connection, _ = self._listener.accept()
        connection.setblocking(False)
        return connection

    async def _serve(
        self, connection: socket.socket, room: asyncio.Semaphore, callers: Callers, handler: Handler
    ) -> None:
        with connection, _surviving():
            try:
                caller = await callers.identify(connection)
            finally:
                room.release()
            self._open[caller.uid] += 1
            try:
                limit = CONNECTIONS_PER_USER if caller.uid else CONNECTIONS_FOR_ROOT
                if self._open[caller.uid] <= limit:
                    await handler(connection, caller)
            finally:
                self._open -= Counter([caller.uid])
                if caller.pidfd >= 0:
                    os.close(caller.pidfd)


@contextmanager
def _surviving() -> Iterator[None]:
    try:
        yield
    except OSError:
        pass  # Peers that vanish are routine, and logging them would let anyone fill the log.
    except Exception:
        log.exception("relaying a connection failed")


def _listen_on(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        ip = None
    if not ip or not ip.is_loopback:
        raise InputError(
            f"the relay can't listen on {address}, as it serves this node alone; "
            "use 127.0.0.1:PORT, [::1]:PORT or unix:PATH"
        )
    family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
    listener = socket.create_server((str(ip), int(port)), family=family, backlog=socket.SOMAXCONN)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _listen_at(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()  # left by a crash
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)  # whatever the umask
    listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    path.chmod(0o666)
    return listener
