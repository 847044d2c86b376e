"""Waiting for a descriptor without reading from it."""

import asyncio
import select
import socket


async def readable(source: socket.socket | select.epoll) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(source)
