"""Shares one port between HTTP/1.1 and gRPC, by a connection's first bytes.

gRPC's server can't adopt a connection, so HTTP/2 is relayed to it over a private socket.
"""

import asyncio
from collections.abc import Callable
from typing import cast

_PREFACE = b"PRI * HTTP/2.0"
_PATIENCE = 60  # seconds for a client to say something


class _Relay(asyncio.Protocol):
    """Writes what it reads to another transport, no faster than that one sends."""

    def __init__(self, other: asyncio.Transport) -> None:
        self._other = other

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()


class Switchboard(asyncio.Protocol):
    """Holds one connection until it knows whose it is."""

    def __init__(self, http: Callable[[], asyncio.Protocol], grpc_path: str) -> None:
        self._http = http
        self._grpc_path = grpc_path
        self._received = b""
        self._dialing: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_PATIENCE, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._dialing:
            self._dialing.cancel()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._dialing or _PREFACE.startswith(self._received):
            return
        if self._received.startswith(_PREFACE):
            self._client.pause_reading()
            self._dialing = asyncio.create_task(self._relay())
        else:
            self._hand_to(self._http())

    async def _relay(self) -> None:
        try:
            server, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: _Relay(self._client), self._grpc_path
            )
        except OSError:
            self._client.close()
            return
        self._client.resume_reading()
        self._hand_to(_Relay(server))

    def _hand_to(self, protocol: asyncio.Protocol) -> None:
        self._timer.cancel()
        self._client.set_protocol(protocol)
        protocol.connection_made(self._client)
        protocol.data_received(self._received)
