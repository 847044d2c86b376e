"""Serves a decision point over gRPC and HTTP at one address."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from tempfile import TemporaryDirectory

from aiohttp import web

from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.decision_point.files import Loaded
from ebpf_agent.decision_point.grpc_api import serving_grpc
from ebpf_agent.decision_point.http_api import application
from ebpf_agent.decision_point.listeners import bound
from ebpf_agent.decision_point.service import DecisionPoint
from ebpf_agent.decision_point.switchboard import Switchboard

_GRACE = 2  # seconds for calls in progress at shutdown


@asynccontextmanager
async def serving(
    source: DecisionPoint | CedarPolicy, address: str, insecure: bool = False
) -> AsyncIterator[str]:
    """Serves at `host:port` or `unix:path`. Yields the address, with the port chosen for 0."""
    point = source if isinstance(source, DecisionPoint) else DecisionPoint(Loaded(lambda: source))
    protected = insecure or (point.tls and point.tokens)
    async with AsyncExitStack() as stack:
        sockets, address = stack.enter_context(bound(address, local_only=not protected))
        grpc_path = stack.enter_context(TemporaryDirectory(prefix="ebpf-agent-")) + "/grpc"
        await stack.enter_async_context(serving_grpc(point, grpc_path, _GRACE))
        http = web.AppRunner(application(point), access_log=None, shutdown_timeout=_GRACE)
        await http.setup()
        stack.push_async_callback(http.cleanup)
        assert http.server
        for listener in sockets:
            server = await asyncio.get_running_loop().create_server(
                partial(Switchboard, http.server, grpc_path),
                sock=listener,
                ssl=_following(point.tls) if point.tls else None,
                backlog=1024,
            )
            stack.callback(server.close)
        yield address


def _following(tls: Loaded[ssl.SSLContext]) -> ssl.SSLContext:
    """A context that hands each new connection to the one that was loaded last."""

    def switch(connection: ssl.SSLObject, *_: object) -> None:
        connection.context = tls.value

    tls.value.sni_callback = switch
    return tls.value
