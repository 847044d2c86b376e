"""The enrolment socket: the one that agents can reach.

A request is one line of JSON. Without the key `ask` it makes the caller an agent. The answer is
lines of JSON: any events, and then a last line that holds the result or an `error`.
"""

import asyncio
import json
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from ebpf_agent.api import codes
from ebpf_agent.api.backend import Backend, Caller, Enrolment
from ebpf_agent.api.history import History, send_history
from ebpf_agent.api.lines import send
from ebpf_agent.api.listener import Stay
from ebpf_agent.api.notices import Watch, send_notices
from ebpf_agent.api.scope import Scope
from ebpf_agent.api.why import Why, explain
from ebpf_agent.errors import Error, InputError

MAX_REQUEST = 32 * 1024  # Room for a path of PATH_MAX bytes, all of them escaped.
PATIENCE = 10  # seconds

Request = Enrolment | Why | History | Watch
_KINDS: dict[str | None, type[Request]] = {
    None: Enrolment,
    "why": Why,
    "history": History,
    "watch": Watch,
}

log = logging.getLogger(__name__)


async def answer(backend: Backend, connection: socket.socket, caller: Caller) -> Stay | None:
    try:
        request = _parse(await _read_line(connection))
    except Error as error:
        await send(connection, _refusal(error))
        return None
    reply = partial(_reply, backend, connection, caller, request)
    if isinstance(request, Watch) and request.follow:
        return partial(_until_hang_up, connection, reply)
    await reply()
    return None


async def _reply(
    backend: Backend, connection: socket.socket, caller: Caller, request: Request
) -> None:
    reply: dict[str, object]
    try:
        match request:
            case Enrolment():
                reply = {"agent": vars(backend.enrol(caller, request))}
            case Why():
                reply = {"done": await explain(backend, Scope(backend, caller), request)}
            case History():
                scope = Scope(backend, caller)
                reply = {"done": await send_history(backend, scope, request, connection)}
            case Watch():
                await send_notices(backend, Scope(backend, caller), request, connection)
                reply = {"done": {}}
    except Error as error:
        reply = _refusal(error)
    except ConnectionError, TimeoutError:
        return
    except Exception:
        log.exception("answering process %d failed", caller.pid)
        reply = {"code": "INTERNAL", "error": codes.INTERNAL}
    await send(connection, reply)


def _refusal(error: Error) -> dict[str, object]:
    return {"code": codes.code_of(error), "error": str(error)}


async def _until_hang_up(connection: socket.socket, reply: Callable[[], Awaitable[None]]) -> None:
    hang_up = asyncio.get_running_loop().sock_recv(connection, 1)
    tasks = [asyncio.ensure_future(each) for each in (reply(), hang_up)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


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


def _parse(line: bytes) -> Request:
    try:
        # msgspec's own parser refuses the lone surrogates that stand for a path's odd bytes.
        fields = msgspec.convert(json.loads(line), dict)
        ask = msgspec.convert(fields.pop("ask", None), str | None)
        if ask not in _KINDS:
            raise InputError(f"this daemon can't answer {ask!r}; upgrade it")
        request: Request = msgspec.convert(fields, _KINDS[ask])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"the request is malformed: {error}") from None
    # A newer client may be asking for a restriction, which must not be dropped in silence.
    if unknown := fields.keys() - vars(request).keys():
        raise InputError(f"this daemon does not know {min(unknown)!r}; upgrade it")
    return request
