"""Finds the agents that nobody registered."""

import asyncio
from pathlib import Path

import grpc

from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.registry import Registry
from ebpf_agent.api.backend import AgentInfo
from ebpf_agent.api.gate import Gate
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.kernel.sensor import Sensor
from ebpf_agent.policy.model import Policy


class Discovery:
    def __init__(
        self,
        sensor: Sensor,
        registry: Registry,
        enroller: Enroller,
        recorder: Recorder,
        state_dir: Path,
        node: str,
    ) -> None:
        pass

    def configure(self, policy: Policy) -> None:
        """Called at each load, and first before the programs are attached."""

    async def run(self) -> None:
        """Starts once the programs are attached, and runs until it is cancelled."""
        await asyncio.Event().wait()

    def flush(self) -> None:
        """Acts on all that the kernel has reported so far."""

    def findings(self, owner: int | None) -> list[AgentInfo]:
        """For `ps`: the live findings that are not instances."""
        return []

    def add_service(self, server: grpc.aio.Server, gate: Gate) -> None:
        """Adds the inventory to the daemon's server."""
