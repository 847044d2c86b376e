"""Tells systemd that the daemon is ready, and that its loop still turns. See sd_notify(3)."""

import asyncio
import os
import socket

_RETRY = 0.1  # seconds


async def reassure() -> None:
    """Does nothing unless systemd listens."""
    if not (address := os.environ.pop("NOTIFY_SOCKET", "")):  # our children are not to speak for us
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:

        async def say(news: bytes) -> None:
            while True:
                try:
                    systemd.sendto(news, "\0" + address[1:] if address[0] == "@" else address)
                    return
                except OSError:  # its queue is full, or it is restarting
                    await asyncio.sleep(_RETRY)

        await say(b"READY=1")
        while patience := int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6:
            await say(b"WATCHDOG=1")
            await asyncio.sleep(patience / 3)
