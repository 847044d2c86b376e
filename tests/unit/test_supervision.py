"""What the daemon tells systemd. tests/hosts has the real one listen."""

import asyncio
import os
import socket
from contextlib import suppress

import pytest

from ebpf_agent.supervision import reassure


@pytest.fixture(params=["", "@"], ids=["path", "abstract"])
def systemd(request, tmp_path, monkeypatch):
    address = f"{request.param}{tmp_path}/notify"
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    monkeypatch.setenv("WATCHDOG_USEC", "30000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(address.replace("@", "\0", len(request.param)))
        yield listener


def first_news(systemd, count):
    async def listen():
        speaking, news = asyncio.create_task(reassure()), []
        await asyncio.sleep(0)  # its first try
        async with asyncio.timeout(30):
            while len(news) < count:
                if message := await asyncio.get_running_loop().sock_recv(systemd, 100):
                    news.append(message)
        speaking.cancel()
        return news

    return asyncio.run(listen())


def test_it_is_ready_and_then_alive_and_its_children_are_not_told_where(systemd):
    assert first_news(systemd, 3) == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    assert "NOTIFY_SOCKET" not in os.environ


def test_readiness_is_not_lost_to_a_full_queue(systemd):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as other:
        with suppress(BlockingIOError):
            while True:
                other.sendto(b"", systemd.getsockname())
        assert first_news(systemd, 1) == [b"READY=1"]
