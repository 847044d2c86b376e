"""The webhook, against a server on loopback."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ebpf_agent.deciders import notify
from tests.people import ROOT, SECRET, Desk, human


@asynccontextmanager
async def webhook(status=200, **options):
    """A desk, the URL, and a queue of (headers, message). With no status, it never replies."""
    received = asyncio.Queue()

    async def handle(request):
        received.put_nowait((request.headers, await request.json()))
        if not status:
            await asyncio.Event().wait()
        return web.Response(status=status, text="ok", headers={"Location": "/elsewhere"})

    desk, server = Desk(), RawTestServer(handle)
    await server.start_server(**options)
    try:
        async with asyncio.timeout(60):
            yield desk, str(server.make_url("/hooks/t0ps3cret")), received
    finally:
        await desk.approvals.close()
        await server.close()


def test_a_new_request_is_announced_once_and_harmlessly():
    async def scenario():
        async with webhook() as (desk, url, received):
            args = ("git", SECRET, "` <!channel>\n\udcff", "x" * 5000)
            for _ in range(2):
                await desk.abandon(human(notify=url), args=args)
            await desk.abandon(human(notify=url), target="/next")
            messages = {m["target"]: m for _, m in [await received.get(), await received.get()]}
            return desk.listed()[0], messages

    request, messages = asyncio.run(scenario())
    message = messages["/usr/bin/git"]
    assert "/next" in messages
    assert (message["id"], message["node"], message["args"]) == (request.id, "n1", request.args)
    assert SECRET not in repr(message)
    assert r"'\x60 &lt;!channel&gt;\n\xff'" in message["text"] and "cut short" in message["text"]
    assert f"`ebpf-agent approve {request.id}`" in message["text"]


@pytest.mark.parametrize("status", [None, 307, 404])
def test_a_slow_or_failing_webhook_changes_nothing(status, caplog):
    async def scenario():
        async with webhook(status) as (desk, url, received):
            held = await desk.ask(human(notify=url))
            await received.get()
            while status and not caplog.text:
                await asyncio.sleep(0.01)
            desk.approvals.approve(desk.listed()[0].id, ROOT)
            assert (await held).allowed and received.empty()

    asyncio.run(scenario())
    assert ("the webhook was not told" in caplog.text) == bool(status)
    assert "t0ps3cret" not in caplog.text


def test_messages_are_bounded_and_what_is_left_out_is_counted(monkeypatch):
    monkeypatch.setattr(notify, "MAX_PER_AGENT", 2)
    monkeypatch.setattr(notify, "MAX_PER_WEBHOOK", 3)
    monkeypatch.setattr(notify, "WINDOW", 1)

    async def scenario():
        async with webhook() as (desk, url, received):
            for target, instance in zip("abcdef", "111122", strict=True):
                await desk.ask(human(notify=url), target=target, instance=f"i{instance}")
            await asyncio.sleep(1.05)
            await desk.ask(human(notify=url), target="g")
            return [(await received.get())[1] for _ in range(4)]

    skipped = {message["target"]: message["skipped"] for message in asyncio.run(scenario())}
    assert skipped == {"a": 0, "b": 0, "e": 2, "g": 1}
