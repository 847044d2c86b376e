"""Sends lines of JSON to a client of the enrolment socket."""

import asyncio
import json
import socket
from collections.abc import Sequence

PATIENCE = 60  # seconds that a client may take to read one batch


async def send_lines(connection: socket.socket, lines: Sequence[bytes]) -> None:
    async with asyncio.timeout(PATIENCE):
        await asyncio.get_running_loop().sock_sendall(connection, b"\n".join([*lines, b""]))


async def send(connection: socket.socket, reply: object) -> None:
    await send_lines(connection, [json.dumps(reply).encode()])
