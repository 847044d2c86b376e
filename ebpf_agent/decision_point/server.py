"""Serves a Cedar policy as `agentguard.v1.AccessEvaluation`, with the standard health service."""

import errno
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc  # type: ignore[import-untyped]

from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.errors import Error, InputError
from ebpf_agent.proto import agentguard_pb2_grpc
from ebpf_agent.proto.agentguard_pb2 import EvaluationRequest, EvaluationResponse

SERVICE = "agentguard.v1.AccessEvaluation"
_GRACE = 2  # seconds for calls in progress at shutdown


class _AccessEvaluation(agentguard_pb2_grpc.AccessEvaluationServicer):
    def __init__(self, policy: CedarPolicy) -> None:
        self._policy = policy

    async def Evaluation(
        self,
        request: EvaluationRequest,
        context: "grpc.aio.ServicerContext[EvaluationRequest, EvaluationResponse]",
    ) -> EvaluationResponse:
        try:
            return self._policy.evaluate(request)
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))


@asynccontextmanager
async def serving(policy: CedarPolicy, address: str) -> AsyncIterator[str]:
    """Serves at `host:port` or `unix:path`. Yields the address, with the port chosen for 0."""
    _check_free(address)
    # With SO_REUSEPORT, a second server would silently take a share of the questions.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    agentguard_pb2_grpc.add_AccessEvaluationServicer_to_server(_AccessEvaluation(policy), server)
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise Error(f"Can't listen on {address}. Choose another address.") from error
    await server.start()
    try:
        yield address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(_GRACE)


def _check_free(address: str) -> None:
    """gRPC gives no cause, settles for some of a name's addresses, and unlinks a live socket."""
    try:
        if address.startswith("unix:"):
            _check_path(address.removeprefix("unix:"))
        else:
            _check_port(address)
    except OSError as error:
        cause = error.strerror or error
        raise Error(f"Can't listen on {address}: {cause}. Choose another address.") from error


def _check_path(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError(errno.EADDRINUSE, "Address already in use")


def _check_port(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and host.isascii() and port.isdecimal() and int(port) < 65536):
        raise InputError(f"{address!r} is not an address. Give HOST:PORT or unix:PATH.")
    places = socket.getaddrinfo(host.strip("[]").encode(), int(port), type=socket.SOCK_STREAM)
    failures = []
    for family, *_, place in places:
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(place)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)  # such as localhost's ::1 on a host without IPv6
    if len(failures) == len(places):
        raise failures[0]
