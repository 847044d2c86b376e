"""Tells gRPC who its callers are.

grpcio can't read a Unix peer's credentials, but it does report a peer's address. So we accept each
connection ourselves and copy its bytes to the gRPC server from an address that stands for that
caller alone. In another network namespace somebody could bind that address a second time, so the
server is in a directory that only the daemon's user may enter, and that agents are kept out of.
"""

import asyncio
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from ebpf_agent.api.backend import Caller
from ebpf_agent.errors import Error

_CHUNK = 256 * 1024


class Relay:
    def __init__(self, server: Path) -> None:
        self._server = server
        self._callers: dict[str, Caller] = {}

    @property
    def address(self) -> str:
        """Where the gRPC server must listen."""
        return f"unix:{quote(bytes(self._server))}"

    def caller(self, peer: str) -> Caller | None:
        """Who is behind a call's `context.peer()`, for as long as they are connected."""
        return self._callers.get(peer)

    async def carry(self, connection: socket.socket, caller: Caller) -> None:
        name = f"ebpf-agent-{secrets.token_hex(16)}"
        peer = f"unix-abstract:{name}"
        # A bare socket, as a transport might free the name while it still stands for the caller.
        with socket.socket(socket.AF_UNIX) as inner:
            inner.setblocking(False)
            inner.bind(f"\0{name}")
            inner.connect(bytes(self._server))  # A Unix socket connects or fails at once.
            self._callers[peer] = caller
            try:
                async with asyncio.TaskGroup() as copies:
                    copies.create_task(_copy(connection, inner))
                    copies.create_task(_copy(inner, connection))
            except* EOFError, OSError:
                pass  # HTTP/2 has no use for a half-open connection.
            finally:
                del self._callers[peer]


@contextmanager
def private_relay(directory: Path) -> Iterator[Relay]:
    """Makes the directory afresh, and removes it afterwards."""
    try:
        if not directory.parent.exists():
            directory.parent.mkdir(parents=True)
            directory.parent.chmod(0o755)  # whatever the umask
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(mode=0o700)
    except OSError as error:
        raise Error(f"can't make {directory}: {error.strerror}") from None
    try:
        yield Relay(directory / "api")
    finally:
        shutil.rmtree(directory, ignore_errors=True)


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, _CHUNK):
        await loop.sock_sendall(sink, data)
        await asyncio.sleep(0)  # Neither call yields while its socket is ready.
    raise EOFError
