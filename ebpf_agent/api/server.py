"""Runs the daemon's two sockets."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2_grpc  # type: ignore[import-untyped]

from ebpf_agent import paths
from ebpf_agent.api import enrol_server
from ebpf_agent.api.backend import Backend
from ebpf_agent.api.gate import Gate
from ebpf_agent.api.listener import listen
from ebpf_agent.api.relay import Relay, private_relay
from ebpf_agent.api.service import DaemonService, HealthService
from ebpf_agent.proto.api_pb2_grpc import add_DaemonServicer_to_server

AddService = Callable[[grpc.aio.Server, Gate], None]

_OPTIONS = [
    ("grpc.max_receive_message_length", 64 * 1024),
    ("grpc.max_concurrent_streams", 8),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 60_000),
]


@asynccontextmanager
async def serve(
    backend: Backend, run_dir: Path, services: Sequence[AddService] = ()
) -> AsyncIterator[None]:
    with private_relay(run_dir / paths.INNER_DIR.name) as relay:
        # The API opens last, so that whoever has waited for it can enrol.
        async with (
            _grpc_server(backend, relay, services),
            listen(run_dir / paths.ENROL_SOCKET.name, partial(enrol_server.answer, backend)),
            listen(run_dir / paths.API_SOCKET.name, relay.carry),
        ):
            yield


@asynccontextmanager
async def _grpc_server(
    backend: Backend, relay: Relay, services: Sequence[AddService]
) -> AsyncIterator[None]:
    gate = Gate(backend, relay)
    server = grpc.aio.server(options=_OPTIONS)
    add_DaemonServicer_to_server(DaemonService(backend, gate), server)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(backend, gate), server)
    for add in services:
        add(server, gate)
    server.add_insecure_port(relay.address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=None)
