"""What the daemon adds to a held operation: `python -m bench.holds`."""

import asyncio
import os
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

from bench import ring
from bench.deciders import Instant, nobody
from ebpf_agent import abi
from ebpf_agent.agents.instance import Origin, derive
from ebpf_agent.api.backend import Enrolment
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.records import Decoder
from ebpf_agent.audit.store import Store
from ebpf_agent.deciders.holds import Holds
from ebpf_agent.deciders.panel import Panel
from ebpf_agent.deciders.pool import Surroundings
from ebpf_agent.kernel.generations import Generation
from ebpf_agent.kernel.pleas import Pleas
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.policy.model import RuleInfo

QUESTIONS = 5000


class Kernel:
    """Stands in for the ring of pleas and the map of replies."""

    def __init__(self) -> None:
        self._ring = ring.MemoryRing()
        self._ring.fd = os.eventfd(0)
        self._replied = asyncio.Event()
        self._when = 0.0
        self.sensor = ring.sensor()
        self.sensor.daemon, self.sensor.instances, self.sensor.agent = os.getpid(), set, None
        self.sensor.own_ring, self.sensor.own_map = lambda _: self._ring, lambda _: self

    def set(self, _ticket: object, reply: abi.Reply) -> None:
        assert reply.allowed
        self._when = time.perf_counter()
        self._replied.set()

    async def ask(self, serial: int) -> float:
        """Milliseconds from the question's record to its reply."""
        plea = abi.Plea(serial, serial, pid=7, thread=7, asks=abi.RuleList(1))
        fields = {"args": b"pip\0install\0package%d\0" % serial, "cwd": b"/home/alice/project"}
        record = ring.record(abi.Op.EXEC, b"/usr/bin/pip", instance=1, generation=1, **fields)
        self._ring.load([bytes(plea) + record])
        self._replied.clear()
        start = time.perf_counter()
        os.eventfd_write(self._ring.fd, 1)
        await self._replied.wait()
        os.eventfd_read(self._ring.fd)
        return (self._when - start) * 1000


async def main(store: Store) -> None:
    kernel = Kernel()
    rule = RuleInfo("installs", "coding", abi.Action.ASK, "", "policy.yaml", 7, "gate")
    generation = Generation(1, "9c1e44d0", {}, [rule], {})
    origin = Origin(1, "7f3a", 0, "root", 0, None, 0, 7, None)
    instances = {1: derive(Enrolment("lead"), origin, None, 0)}
    decoder = Decoder("node-1", instances, {1: generation})
    recorder = Recorder(kernel.sensor, store, decoder, "node-1", lambda _: None)
    panel = Panel(Surroundings(nobody, nobody, lambda *_: None))
    with patch("ebpf_agent.deciders.pool.make_client", lambda _: Instant()):
        gate = Decider.model_validate({"kind": "agentguard", "address": "127.0.0.1:9"})
        panel.seat(await panel.prepare({"gate": gate}))
    registry = SimpleNamespace(is_same=lambda *_: True)
    generations = SimpleNamespace(current=generation)
    holds = Holds(Pleas(kernel.sensor), registry, generations, decoder, recorder, panel.ask)
    listening = asyncio.create_task(holds.run())
    times = [await kernel.ask(serial) for serial in range(1, QUESTIONS + 1)]
    listening.cancel()
    assert recorder.stored == QUESTIONS
    median, worst = statistics.median(times), statistics.quantiles(times, n=100)[98]
    print(f"{median:.2f} ms at the median, {worst:.2f} ms at the 99th percentile")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        asyncio.run(main(Store(Path(directory, "events.db"))))
