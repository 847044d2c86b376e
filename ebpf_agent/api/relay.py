"""Tells gRPC who its callers are.

grpcio can't read a Unix peer's credentials, but it does report a peer's address. So we accept each
connection ourselves and copy its bytes to the gRPC server from an address that stands for that
caller alone. Both addresses are abstract: in another network namespace, where somebody could bind
a caller's address a second time, the server's does not exist.
"""

import asyncio
import secrets
import socket

from ebpf_agent.api.backend import Caller

_CHUNK = 256 * 1024


class Relay:
    def __init__(self) -> None:
        self._server = _random_name()
        self._callers: dict[str, Caller] = {}

    @property
    def address(self) -> str:
        """Where the gRPC server must listen."""
        return f"unix-abstract:{self._server}"

    def caller(self, peer: str) -> Caller | None:
        """Who is behind a call's `context.peer()`, for as long as they are connected."""
        return self._callers.get(peer)

    async def carry(self, connection: socket.socket, caller: Caller) -> None:
        name = _random_name()
        peer = f"unix-abstract:{name}"
        # A bare socket, as a transport might free the name while it still stands for the caller.
        with socket.socket(socket.AF_UNIX) as inner:
            inner.setblocking(False)
            inner.bind(f"\0{name}")
            inner.connect(f"\0{self._server}")  # A Unix socket connects or fails at once.
            self._callers[peer] = caller
            try:
                async with asyncio.TaskGroup() as copies:
                    copies.create_task(_copy(connection, inner))
                    copies.create_task(_copy(inner, connection))
            except* (EOFError, OSError):
                pass  # HTTP/2 has no use for a half-open connection.
            finally:
                del self._callers[peer]


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, _CHUNK):
        await loop.sock_sendall(sink, data)
        await asyncio.sleep(0)  # Neither call yields while its socket is ready.
    raise EOFError


def _random_name() -> str:
    return f"ebpf-agent-{secrets.token_hex(16)}"
