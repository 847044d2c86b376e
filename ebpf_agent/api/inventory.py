"""The gRPC service that lists what discovery has found."""

import json
from collections.abc import AsyncIterator, Callable, Sequence

import grpc
import msgspec

from ebpf_agent.api.gate import Context, Gate
from ebpf_agent.proto import inventory_pb2 as pb
from ebpf_agent.proto import inventory_pb2_grpc

Export = Callable[[int, int | None], Sequence[msgspec.Struct]]

_BATCH = 500


class InventoryService(inventory_pb2_grpc.InventoryServicer):
    def __init__(self, export: Export, gate: Gate) -> None:
        self._export, self._gate = export, gate

    async def ListFindings(
        self, request: pb.ListFindingsRequest, context: Context
    ) -> AsyncIterator[pb.FindingBatch]:
        async with self._gate.admit(context) as caller:
            records = self._export(max(request.since, 0), caller.uid or None)
            for first in range(0, len(records), _BATCH):
                batch = msgspec.to_builtins(records[first : first + _BATCH])
                yield pb.FindingBatch(lines=[json.dumps(each).encode() for each in batch])


def add_service(export: Export, server: grpc.aio.Server, gate: Gate) -> None:
    inventory_pb2_grpc.add_InventoryServicer_to_server(InventoryService(export, gate), server)
