"""All that the daemon does for one `assembly` decider."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.registry import Registry
from ebpf_agent.assembly import decider
from ebpf_agent.assembly.door import Door
from ebpf_agent.assembly.node import Node
from ebpf_agent.assembly.orders import Orders
from ebpf_agent.assembly.relay import Relay
from ebpf_agent.assembly.reporter import Reporter
from ebpf_agent.assembly.route import Route
from ebpf_agent.assembly.wards import Wards
from ebpf_agent.assembly.witness import Witness
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.store import Store
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.policy.decider_schema import Decider


class Host(NamedTuple):
    """What the daemon lends to each."""

    registry: Registry
    enroller: Enroller
    recorder: Recorder
    store: Store
    orders: Orders
    directory: Path
    node: str


class Gateway:
    def __init__(self, name: str, config: Decider, host: Host) -> None:
        """Raises an `Error` if its files can't be used. Connects to nothing yet."""
        self.config = config
        self._host, self._route = host, Route(config)
        self._node = Node(config, self._route, host.node, host.directory / f"{name}.key")
        bookmark = host.directory / f"{name}.reported"
        self._reporter = Reporter(self._node, host.store, host.recorder, bookmark)
        self._asking: set[asyncio.Task[Answer]] = set()

    def serves(self, config: Decider) -> bool:
        """Whether the same connections and the same registration will do."""
        kept = {"address", "org", "team", "tls", "token_file", "relay"}
        same = config.model_dump(include=kept) == self.config.model_dump(include=kept)
        return same and Route(config).certificates == self._route.certificates

    async def ask(self, question: Question) -> Answer:
        asking = asyncio.create_task(decider.ask(self._node, self.config, question))
        self._asking.add(asking)
        try:
            await asyncio.wait([asking])
        finally:
            self._asking.discard(asking)
            asking.cancel()
        if asking.cancelled():
            raise DeciderError("the daemon left the gateway meanwhile")
        return asking.result()

    def dismiss_questions(self) -> None:
        for asking in self._asking:
            asking.cancel()

    async def run(self, door: Door | None) -> None:
        host, note, tls = self._host, self._host.recorder.note, self.config.tls
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._node.run())
            tasks.create_task(self._reporter.run())
            if door:
                wards = Wards(host.registry, host.orders, self._node, self._route, note)
                witness = Witness(host.registry, host.enroller, wards, note)
                relay = Relay(self._route, witness, lends_certificate=bool(tls and tls.cert_file))
                tasks.create_task(wards.run())
                tasks.create_task(relay.run(door))
