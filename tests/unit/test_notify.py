"""The webhook, against a server on loopback."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ebpf_agent.deciders import notify
from ebpf_agent.policy.decider_schema import Tls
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


@pytest.mark.parametrize("status", [None, 307, 404, 503])
def test_a_slow_or_failing_webhook_changes_nothing(status, caplog, monkeypatch):
    monkeypatch.setattr(notify, "RETRY_PAUSES", (0, 0))

    async def scenario():
        async with webhook(status) as (desk, url, received):
            held = await desk.ask(human(notify=url))
            await received.get()
            while status and not caplog.text:
                await asyncio.sleep(0.01)
            desk.approvals.approve(desk.listed()[0].id, ROOT)
            assert (await held).allowed
            assert received.qsize() == (2 if status == 503 else 0)

    asyncio.run(scenario())
    assert ("the webhook was not told" in caplog.text) == bool(status)
    assert "t0ps3cret" not in caplog.text


@pytest.mark.parametrize("trusted", [True, False])
def test_mutual_tls_and_a_token(tmp_path, trusted, caplog, monkeypatch):
    monkeypatch.setattr(notify, "RETRY_PAUSES", ())
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    authority.issue_cert("chat.example.com").configure_cert(context)
    ca, own, token = (str(tmp_path / name) for name in ("ca", "own", "token"))
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(ca)
    authority.issue_cert("n1").private_key_and_cert_chain_pem.write_to_path(own)
    (tmp_path / "token").write_bytes(b"not-a-real-token\r\n")
    tls = Tls(ca_file=ca, cert_file=own, key_file=own, server_name="chat.example.com")

    async def scenario():
        async with webhook(ssl=context) as (desk, url, received):
            await desk.ask(human(notify=url, tls=tls, token_file=token))
            while received.empty() and "not told" not in caplog.text:
                await asyncio.sleep(0.01)
            return None if received.empty() else received.get_nowait()[0]["Authorization"]

    assert asyncio.run(scenario()) == ("Bearer not-a-real-token" if trusted else None)
    assert ("CERTIFICATE_VERIFY_FAILED" in caplog.text) != trusted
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
