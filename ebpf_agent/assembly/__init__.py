"""Agent Assembly: its gateway as a decider, and as a source of identity."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from ebpf_agent.agents.controls import Controls
from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.registry import Registry
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.store import Store
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.policy.decider_schema import Decider


class Assembly:
    """Lasts as long as the daemon, so that a reload does not register the node anew."""

    def __init__(
        self,
        registry: Registry,
        enroller: Enroller,
        controls: Controls,
        recorder: Recorder,
        store: Store,
        state_dir: Path,
        node: str,
    ) -> None:
        pass

    async def configure(self, deciders: Mapping[str, Decider]) -> None:
        """Called at each load with all the deciders. An `Error` refuses the policy."""

    async def ask(self, decider: str, question: Question) -> Answer:
        """Takes the redacted question, and keeps to the decider's own timeouts."""
        raise DeciderError("no gateway can be asked yet")

    async def run(self) -> None:
        """Until it is cancelled."""
        await asyncio.Event().wait()
