"""The client of the gRPC API. It returns the daemon's own types and raises its errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import grpc

from ebpf_agent import paths
from ebpf_agent.api.backend import Affected, AgentInfo, Status
from ebpf_agent.api.codes import HUNG_UP, error_of
from ebpf_agent.api.dial import UnavailableError, dial
from ebpf_agent.api.wire import pack, unpack
from ebpf_agent.proto import api_pb2 as pb
from ebpf_agent.proto.api_pb2_grpc import DaemonStub

PATIENCE = 60  # seconds, for each call but `events`

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A pooled connection may be that of another process, or of a daemon that has gone.
    ("grpc.use_local_subchannel_pool", 1),
]


class Client:
    def __init__(self, channel: grpc.Channel, patience: float) -> None:
        self.channel = channel  # for the stubs of the other services
        self._stub = DaemonStub(channel)
        self._patience = patience

    def status(self) -> Status:
        return Status(**unpack(self._stub.GetStatus(pb.GetStatusRequest(), self._patience)))

    def agents(self) -> list[AgentInfo]:
        response = self._stub.ListAgents(pb.ListAgentsRequest(), self._patience)
        return [AgentInfo(**unpack(agent)) for agent in response.agents]

    def register(self, **fields: object) -> AgentInfo:
        """Takes the fields of a RegisterRequest."""
        request = pack(pb.RegisterRequest, **fields)
        return AgentInfo(**unpack(self._stub.Register(request, self._patience)))

    def kill(self, name: str) -> Affected:
        return Affected(**unpack(self._stub.Kill(pack(pb.KillRequest, name=name), self._patience)))

    def freeze(self, name: str) -> Affected:
        request = pack(pb.ControlRequest, name=name)
        return Affected(**unpack(self._stub.Freeze(request, self._patience)))

    def thaw(self, name: str) -> Affected:
        request = pack(pb.ControlRequest, name=name)
        return Affected(**unpack(self._stub.Thaw(request, self._patience)))

    def quarantine(self, name: str) -> Affected:
        request = pack(pb.ControlRequest, name=name)
        return Affected(**unpack(self._stub.Quarantine(request, self._patience)))

    def release(self, name: str) -> Affected:
        request = pack(pb.ControlRequest, name=name)
        return Affected(**unpack(self._stub.Release(request, self._patience)))

    def reload(self) -> Status:
        return Status(**unpack(self._stub.ReloadPolicy(pb.ReloadPolicyRequest(), self._patience)))

    def events(self, **fields: object) -> Iterator[Sequence[bytes]]:
        """Takes the fields of a ListEventsRequest, and yields batches of JSON lines."""
        for batch in self._stub.ListEvents(pack(pb.ListEventsRequest, **fields)):
            yield batch.lines


@contextmanager
def connect(path: Path | None = None, patience: float = PATIENCE) -> Iterator[Client]:
    """A call that fails ends the block with an `errors.Error`."""
    path = path or paths.API_SOCKET
    dial(path, patience).close()  # gRPC would not say why it can't connect.
    try:
        with grpc.insecure_channel(f"unix:{quote(bytes(path))}", _OPTIONS) as channel:
            yield Client(channel, patience)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            raise UnavailableError(HUNG_UP) from None
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise UnavailableError("the daemon did not answer in time; see its log") from None
        raise error_of(error.code().name, error.details() or error.code().name) from None
