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
lazy from ebpf_agent.assembly.gateway import Host
lazy from ebpf_agent.assembly.gateways import Gateways
lazy from ebpf_agent.assembly.orders import Orders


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
        self._registry, self._enroller, self._controls = registry, enroller, controls
        self._recorder, self._store, self._node = recorder, store, node
        self._directory = state_dir / "assembly"
        self._gateways: Gateways | None = None
        self._needed = asyncio.Event()

    async def configure(self, deciders: Mapping[str, Decider]) -> None:
        """Called at each load with all the deciders. An `Error` refuses the policy."""
        configs = {name: each for name, each in deciders.items() if each.kind == "assembly"}
        if configs and not self._gateways:
            self._gateways = self._make_gateways()
            self._needed.set()
        if self._gateways:
            self._gateways.configure(configs)

    async def ask(self, decider: str, question: Question) -> Answer:
        """Takes the redacted question, and keeps to the decider's own timeouts."""
        if not self._gateways:
            raise DeciderError("it is not in the present policy")
        return await self._gateways.ask(decider, question)

    async def run(self) -> None:
        """Until it is cancelled."""
        await self._needed.wait()
        assert self._gateways
        await self._gateways.run()

    def _make_gateways(self) -> Gateways:
        registry, recorder, store = self._registry, self._recorder, self._store
        suspensions = self._directory / "suspended.json"
        orders = Orders(registry, self._controls, store, recorder.note, suspensions)
        return Gateways(
            Host(registry, self._enroller, recorder, store, orders, self._directory, self._node)
        )
