"""The gRPC service through which people answer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc

from ebpf_agent.api.gate import Context, Gate
from ebpf_agent.api.wire import pack, unpack
from ebpf_agent.deciders.approvals import Approvals
from ebpf_agent.deciders.approvals_people import Person
from ebpf_agent.deciders.approvals_view import Approval
from ebpf_agent.proto import approvals_pb2 as pb
from ebpf_agent.proto import approvals_pb2_grpc

_BRIEF_ARGS, _BRIEF_LENGTH = 24, 200


def add_service(approvals: Approvals, server: grpc.aio.Server, gate: Gate) -> None:
    """Adds the service to the daemon's server."""
    approvals_pb2_grpc.add_ApprovalsServicer_to_server(_Service(approvals, gate), server)


class _Service(approvals_pb2_grpc.ApprovalsServicer):
    def __init__(self, approvals: Approvals, gate: Gate) -> None:
        self._approvals, self._gate = approvals, gate

    async def ListApprovals(
        self, request: pb.ListApprovalsRequest, context: Context
    ) -> pb.ListApprovalsResponse:
        async with self._admit(context) as person:
            listed = self._approvals.listed(person)
            shown = map(_brief, listed) if request.brief else listed
            return pb.ListApprovalsResponse(approvals=map(_message, shown))

    async def Approve(self, request: pb.ApproveRequest, context: Context) -> pb.Approval:
        async with self._admit(context) as person:
            return _message(self._approvals.approve(person=person, **unpack(request)))

    async def Reject(self, request: pb.RejectRequest, context: Context) -> pb.Approval:
        async with self._admit(context) as person:
            return _message(self._approvals.reject(request.id, person, request.reason))

    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.Approval:
        async with self._admit(context) as person:
            return _message(self._approvals.revoke(request.id, person))

    @asynccontextmanager
    async def _admit(self, context: Context) -> AsyncIterator[Person]:
        async with self._gate.admit(context) as caller:
            person = await asyncio.to_thread(Person.look_up, caller.uid)
            self._gate.check(context)  # The caller may have become an agent meanwhile.
            yield person


def _brief(approval: Approval) -> Approval:
    args = [
        a if len(a) <= _BRIEF_LENGTH else f"{a[:_BRIEF_LENGTH]}…"
        for a in approval.args[:_BRIEF_ARGS]
    ]
    return replace(approval, args=[*args, "…"] if len(approval.args) > _BRIEF_ARGS else args)


def _message(approval: Approval) -> pb.Approval:
    return pack(pb.Approval, **vars(approval))
