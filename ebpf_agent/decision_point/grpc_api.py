"""`agentguard.v1.AccessEvaluation`, with the standard health service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc  # type: ignore[import-untyped]

from ebpf_agent.decision_point.query import MAX_BYTES, Action, Party, Query, Record, decode
from ebpf_agent.decision_point.service import DecisionPoint
from ebpf_agent.errors import Error, InputError
from ebpf_agent.proto import agentguard_pb2_grpc
from ebpf_agent.proto.agentguard_pb2 import EvaluationRequest, EvaluationResponse

SERVICE = "agentguard.v1.AccessEvaluation"


class _AccessEvaluation(agentguard_pb2_grpc.AccessEvaluationServicer):
    def __init__(self, point: DecisionPoint) -> None:
        self._point = point

    async def Evaluation(
        self,
        request: EvaluationRequest,
        context: grpc.aio.ServicerContext[EvaluationRequest, EvaluationResponse],
    ) -> EvaluationResponse:
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        if not self._point.admits(headers.get("authorization", "")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Send a valid bearer token.")
        call = {
            "protocol": "grpc",
            "request_id": headers.get("x-request-id"),
            "traceparent": headers.get("traceparent"),
        }
        try:
            [outcome] = await self._point.decide([_query(request)], call)
        except Error as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error))
        if isinstance(outcome, InputError):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(outcome))
        return EvaluationResponse(decision=outcome.allowed, reason=outcome.reason)


def from_grpc(request: EvaluationRequest) -> Query:
    return Query(
        Party(request.subject.type, request.subject.id),
        Action(id=request.action.id),
        Party(request.resource.type, request.resource.id),
        decode(request.context_json or "{}", Record, "context_json"),
        decode(request.entities_json or "[]", list[Record], "entities_json"),
    )


def _query(request: EvaluationRequest) -> Query | InputError:
    try:
        return from_grpc(request)
    except InputError as error:
        return error


@asynccontextmanager
async def serving_grpc(point: DecisionPoint, path: str, grace: float) -> AsyncIterator[None]:
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_BYTES)])
    agentguard_pb2_grpc.add_AccessEvaluationServicer_to_server(_AccessEvaluation(point), server)
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError as error:
        raise Error(f"Can't make the socket {path}. Set TMPDIR to a shorter path.") from error
    await server.start()
    try:
        yield
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(grace)
