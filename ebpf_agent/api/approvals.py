"""The gRPC service through which people answer."""

import grpc

from ebpf_agent.api.gate import Gate
from ebpf_agent.deciders.approvals import Approvals


def add_service(approvals: Approvals, server: grpc.aio.Server, gate: Gate) -> None:
    """Adds the service to the daemon's server."""
