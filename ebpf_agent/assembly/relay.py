"""Passes local processes' calls on to the gateway as bytes, and lets a witness see a few."""

import re
import secrets
import socket
from functools import partial
from typing import Any

import grpc

from ebpf_agent import paths
from ebpf_agent.api.backend import Caller
from ebpf_agent.api.gate import Context
from ebpf_agent.api.relay import Relay as Pipe
from ebpf_agent.api.relay import private_relay
from ebpf_agent.assembly import methods
from ebpf_agent.assembly.door import Door
from ebpf_agent.assembly.passage import pass_on
from ebpf_agent.assembly.route import Route
from ebpf_agent.assembly.witness import Witness

# A server would route `Decide?x` as `Decide`, so no other spelling may pass.
_METHOD = re.compile(r"/[\w.]+/\w+", re.ASCII)
_OWN_SERVICES = "/assembly.", "/grpc.health."
_OPTIONS = [
    ("grpc.max_concurrent_streams", 100),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.http2.max_ping_strikes", 0),  # as the gateway, which takes any keepalive
]


class Relay(grpc.GenericRpcHandler):
    def __init__(self, route: Route, witness: Witness, lends_certificate: bool) -> None:
        self._route, self._witness, self._lends_certificate = route, witness, lends_certificate
        self._channels: dict[int, grpc.aio.Channel] = {}  # by the id() of a connection's Caller

    async def run(self, door: Door) -> None:
        with private_relay(paths.INNER_DIR / secrets.token_hex(4)) as self._pipe:
            server = grpc.aio.server(handlers=[self], options=_OPTIONS)
            server.add_insecure_port(self._pipe.address)
            await server.start()
            try:
                await door.run(self._witness.callers, partial(self._carry, self._pipe))
            finally:
                await server.stop(grace=None)

    async def _carry(self, pipe: Pipe, connection: socket.socket, caller: Caller) -> None:
        # A connection to the gateway for each, so that nobody can use up another's streams.
        async with self._route.channel() as self._channels[id(caller)]:
            try:
                await pipe.carry(connection, caller)
            finally:
                del self._channels[id(caller)]

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler[Any, Any]:
        """On the wire, every kind of call is a stream each way."""
        return grpc.stream_stream_rpc_method_handler(partial(self._pass_on, details.method))

    async def _pass_on(self, path: str, _: object, context: Context) -> None:
        caller = self._pipe.caller(context.peer())
        if caller is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the connection has ended")
        channel = self._channels[id(caller)]
        if refusal := await self._refusal(path, caller):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"ebpf-agent: {refusal}")
        with self._witness.tap(path, caller) as tap:
            await pass_on(path, context, channel, tap)

    async def _refusal(self, path: str, caller: Caller) -> str | None:
        if not _METHOD.fullmatch(path):
            return "that is not the name of a method"
        if self._lends_certificate and not path.startswith(_OWN_SERVICES):
            return "the node's certificate is only for Agent Assembly's services"
        # The gateway would let an agent approve the very operation that it is held in.
        if path == methods.DECIDE_PATH and await self._witness.may_be_agent(caller):
            return "an agent may not decide approvals"
        return None
