"""Passes one gRPC call of any kind on, with its metadata, deadline and status."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import grpc

from ebpf_agent.api.gate import Context

_GRACE = 0.1  # seconds for which to wait and see whether there is just one request


class Observer(Protocol):
    def request(self, data: bytes) -> None: ...

    async def reply(self, data: bytes, call: grpc.aio.Call) -> None: ...


async def pass_on(path: str, context: Context, channel: grpc.aio.Channel, tap: Observer) -> None:
    async def read() -> bytes | None:
        data = await context.read()
        if not isinstance(data, bytes):
            return None
        tap.request(data)
        return data

    async def read_after(earlier: Awaitable[bytes | None]) -> bytes | None:
        return None if await earlier is None else await read()

    first = asyncio.create_task(read())
    tasks: list[asyncio.Task[bytes | None]] = [first, asyncio.create_task(read_after(first))]
    try:
        await asyncio.wait(tasks[1:], timeout=_GRACE)
        metadata, timeout = tuple(context.invocation_metadata() or ()), context.time_remaining()
        call: grpc.aio.UnaryStreamCall[bytes, bytes] | grpc.aio.StreamStreamCall[bytes, bytes]
        if tasks[1].done() and tasks[1].result() is None and (only := first.result()) is not None:
            # grpcio turns a refusal into INTERNAL if it crosses a separate write.
            call = _unary(channel, path)(only, metadata=metadata, timeout=timeout)
        else:
            call = _stream(channel, path)(metadata=metadata, timeout=timeout)
            tasks.append(asyncio.create_task(_send(call, tasks[:], read)))
        try:
            await context.send_initial_metadata(tuple(await call.initial_metadata()))
            with suppress(grpc.aio.AioRpcError):
                async for reply in call:
                    await tap.reply(reply, call)
                    await context.write(reply)
            context.set_code(await call.code())
            context.set_details(await call.details())
            context.set_trailing_metadata(tuple(await call.trailing_metadata()))
        finally:
            call.cancel()
    finally:
        for task in tasks:
            task.cancel()


async def _send(
    call: grpc.aio.StreamStreamCall[bytes, bytes],
    begun: list[asyncio.Task[bytes | None]],
    read: Callable[[], Awaitable[bytes | None]],
) -> None:
    with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        while (request := await (begun.pop(0) if begun else read())) is not None:
            await call.write(request)
        await call.done_writing()


def _unary(channel: grpc.aio.Channel, path: str) -> grpc.aio.UnaryStreamMultiCallable[bytes, bytes]:
    return channel.unary_stream(path)


def _stream(
    channel: grpc.aio.Channel, path: str
) -> grpc.aio.StreamStreamMultiCallable[bytes, bytes]:
    return channel.stream_stream(path)
