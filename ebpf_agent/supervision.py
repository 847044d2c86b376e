"""Tells systemd that the daemon is ready, and that its loop still turns. See sd_notify(3)."""

import asyncio
import os
import socket
from contextlib import suppress


async def reassure() -> None:
    """Does nothing unless systemd listens."""
    if not (address := os.environ.pop("NOTIFY_SOCKET", "")):  # our children are not to speak for us
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:

        def say(news: bytes) -> None:
            with suppress(OSError):  # it is restarting, and will hear the next
                systemd.sendto(news, "\0" + address[1:] if address[0] == "@" else address)

        say(b"READY=1")
        while patience := int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6:
            say(b"WATCHDOG=1")
            await asyncio.sleep(patience / 3)
