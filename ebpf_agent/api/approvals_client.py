"""The client of the service through which people answer."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from ebpf_agent.api import client
from ebpf_agent.api.wire import pack, unpack
from ebpf_agent.deciders.approvals_view import Approval
from ebpf_agent.proto import approvals_pb2 as pb
from ebpf_agent.proto.approvals_pb2_grpc import ApprovalsStub


class ApprovalsClient:
    def __init__(self, channel: grpc.Channel, patience: float = client.PATIENCE) -> None:
        self._stub, self._patience = ApprovalsStub(channel), patience

    def approvals(self, brief: bool = False) -> list[Approval]:
        response = self._stub.ListApprovals(pb.ListApprovalsRequest(brief=brief), self._patience)
        return [Approval(**unpack(approval)) for approval in response.approvals]

    def approve(self, id: str, seconds: float | None = None) -> Approval:
        request = pack(pb.ApproveRequest, id=id, seconds=seconds)
        return Approval(**unpack(self._stub.Approve(request, self._patience)))

    def reject(self, id: str, reason: str = "") -> Approval:
        request = pack(pb.RejectRequest, id=id, reason=reason)
        return Approval(**unpack(self._stub.Reject(request, self._patience)))

    def revoke(self, id: str) -> Approval:
        return Approval(**unpack(self._stub.Revoke(pack(pb.RevokeRequest, id=id), self._patience)))


@contextmanager
def connect() -> Iterator[ApprovalsClient]:
    """A call that fails ends the block with an `errors.Error`."""
    with client.connect() as daemon:
        yield ApprovalsClient(daemon.channel)
