"""The enrolment socket: one line of JSON in, one out, and the caller is an agent."""

import asyncio
import json
import logging
import socket
from dataclasses import asdict

import msgspec

from ebpf_agent.api import codes
from ebpf_agent.api.backend import Backend, Caller, Enrolment
from ebpf_agent.errors import Error, InputError

MAX_REQUEST = 32 * 1024  # Room for a path of PATH_MAX bytes, all of them escaped.
PATIENCE = 10  # seconds

log = logging.getLogger(__name__)


async def answer(backend: Backend, connection: socket.socket, caller: Caller) -> None:
    reply: dict[str, object]
    try:
        request = _parse(await _read_line(connection))
        reply = {"agent": asdict(backend.enrol(caller, request))}
    except Error as error:
        reply = {"code": codes.code_of(error), "error": str(error)}
    except ConnectionError:
        return
    except Exception:
        log.exception("enrolling process %d failed", caller.pid)
        reply = {"code": "INTERNAL", "error": codes.INTERNAL}
    async with asyncio.timeout(PATIENCE):
        line = json.dumps(reply).encode() + b"\n"
        await asyncio.get_running_loop().sock_sendall(connection, line)


async def _read_line(connection: socket.socket) -> bytes:
    line = b""
    try:
        async with asyncio.timeout(PATIENCE):
            while b"\n" not in line:
                if len(line) >= MAX_REQUEST:
                    raise InputError(f"the request is longer than {MAX_REQUEST} bytes")
                room = MAX_REQUEST - len(line)
                if not (chunk := await asyncio.get_running_loop().sock_recv(connection, room)):
                    raise ConnectionAbortedError
                line += chunk
    except TimeoutError:
        raise InputError(f"no request arrived within {PATIENCE} s") from None
    return line


def _parse(line: bytes) -> Enrolment:
    try:
        # msgspec's own parser refuses the lone surrogates that stand for a path's odd bytes.
        fields = json.loads(line)
        request = msgspec.convert(fields, Enrolment)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"the request is malformed: {error}") from None
    # A newer client may be asking for a restriction, which must not be dropped in silence.
    if unknown := fields.keys() - asdict(request).keys():
        raise InputError(f"this daemon does not know {min(unknown)!r}; upgrade it")
    return request
