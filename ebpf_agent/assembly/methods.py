"""The gateway's methods that we call or look into."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from ebpf_agent.proto import assembly_pb2 as pb

TOKEN_HEADER = "x-aa-credential-token"
FAULTS = grpc.aio.AioRpcError, DecodeError  # all that a gateway can make a call raise


@dataclass(frozen=True)
class Method[Request: Message, Reply: Message]:
    path: str
    request: type[Request]
    reply: type[Reply]

    async def call(self, channel: grpc.aio.Channel, request: Request, **options: Any) -> Reply:
        # As bytes, since gRPC's own decoding turns a malformed reply into None.
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(self.path)
        call = send(request.SerializeToString(), **options)
        try:
            await call.code()  # Awaiting the call itself can swallow a cancellation.
        finally:
            call.cancel()
        data: bytes | None = await call
        if data is None:  # a success without a message
            raise DecodeError
        return self.reply.FromString(data)

    async def follow(
        self,
        channel: grpc.aio.Channel,
        request: Request,
        take: Callable[[Reply], None],
        opened: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> bool:
        """Reads a stream. Returns True if the gateway ended it, False if it is shutting down."""
        send: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(self.path)
        call = send(request.SerializeToString(), **options)

        async def read() -> None:
            async for data in call:
                take(self.reply.FromString(data))

        reading = asyncio.create_task(read())
        try:
            await call.initial_metadata()
            opened()
            while not (await asyncio.wait([reading], timeout=1))[0]:
                # It has said GOAWAY, and won't exit while any stream is open.
                if channel.get_state() is not grpc.ChannelConnectivity.READY:
                    return False
            await reading
            return True
        finally:
            call.cancel()
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)


def code_of(fault: BaseException) -> grpc.StatusCode | None:
    return fault.code() if isinstance(fault, grpc.aio.AioRpcError) else None


_LIFE = "/assembly.agent.v1.AgentLifecycleService"
_POLICY = "/assembly.policy.v1.PolicyService"
_APPROVAL = "/assembly.approval.v1.ApprovalService"

CHALLENGE = Method(f"{_LIFE}/RequestChallenge", pb.ChallengeRequest, pb.ChallengeResponse)
REGISTER = Method(f"{_LIFE}/Register", pb.RegisterRequest, pb.RegisterResponse)
HEARTBEAT = Method(f"{_LIFE}/Heartbeat", pb.Credential, pb.HeartbeatResponse)
DEREGISTER = Method(f"{_LIFE}/Deregister", pb.Credential, pb.Empty)
CONTROL = Method(f"{_LIFE}/ControlStream", pb.Credential, pb.ControlCommand)
CHECK = Method(f"{_POLICY}/CheckAction", pb.CheckActionRequest, pb.CheckActionResponse)
HALTS = Method(f"{_POLICY}/OpControlStream", pb.OpControlSubscribeRequest, pb.OpControlMessage)
LIST_PENDING = Method(f"{_APPROVAL}/ListPending", pb.Empty, pb.ListPendingResponse)
DECIDE_PATH = f"{_APPROVAL}/Decide"
SUBSCRIBE = Method(
    "/assembly.gateway.v1.InvalidationService/Subscribe", pb.SubscribeRequest, pb.InvalidationEvent
)
REPORT = Method("/assembly.audit.v1.AuditService/ReportEvents", pb.ReportEventsRequest, pb.Empty)
LINEAGE = Method(
    "/assembly.topology.v1.TopologyService/GetLineage", pb.GetLineageRequest, pb.GetLineageResponse
)
