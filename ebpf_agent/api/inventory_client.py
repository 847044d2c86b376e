"""The client of the inventory's service."""

from ebpf_agent.api.client import PATIENCE, Client
from ebpf_agent.proto.inventory_pb2 import ListFindingsRequest
from ebpf_agent.proto.inventory_pb2_grpc import InventoryStub


def export(client: Client, since: int = 0) -> list[bytes]:
    """The findings and then the node's heartbeat, as lines of JSON."""
    batches = InventoryStub(client.channel).ListFindings(ListFindingsRequest(since=since), PATIENCE)
    return [line for batch in batches for line in batch.lines]
