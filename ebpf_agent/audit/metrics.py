"""Prometheus metrics, and probes. No label holds anything that an agent chooses."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from ebpf_agent.api.backend import Status
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.exports import Export
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.store import Store
from ebpf_agent.errors import Error

_PREFIX = "ebpf_agent_"
_MAX_DECIDERS = 64  # reloads could otherwise add names without end
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2, 10, 60)


class Metrics:
    def __init__(
        self,
        address: tuple[str, int],
        store: Store,
        recorder: Recorder,
        status: Callable[[], Status],
        exports: Sequence[Export],
    ) -> None:
        self._store, self._recorder, self._status, self._exports = store, recorder, status, exports
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            self.listener = socket.create_server(address, family=family)
        except OSError as error:
            raise Error(f"can't serve metrics: {error.strerror}. Set --metrics-address.") from error
        self._events: Counter[tuple[str, str, bool]] = Counter()
        self._deciders: set[str] = set()
        self.removed = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._answers = Histogram(
            f"{_PREFIX}decider_seconds",
            "How long deciders took to answer.",
            ["decider", "outcome"],
            registry=self._registry,
            buckets=_BUCKETS,
        )
        recorder.watchers.append(self._count_events)

    def _count_events(self, events: list[Event]) -> None:
        for event in events:
            self._events[event.op, event.verdict, event.enforced] += (
                1 if event.op == "gap" else event.count
            )

    def count_answer(self, decider: str, outcome: str, seconds: float) -> None:
        if len(self._deciders) < _MAX_DECIDERS:
            self._deciders.add(decider)
        name = decider if decider in self._deciders else "other"
        self._answers.labels(name, outcome).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        waiting = self._recorder.waiting  # before the status, which empties the ring
        status = self._status()
        events = CounterMetricFamily(
            f"{_PREFIX}events",
            "Operations and steps recorded.",
            labels=["op", "verdict", "enforced"],
        )
        for (op, verdict, enforced), count in self._events.items():
            events.add_metric([op, verdict, str(enforced).lower()], count)
        yield events
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for kind, name, text, value in [
            (
                counter,
                "events_lost",
                "Events that found the ring or the disk full.",
                status.events_lost,
            ),
            (counter, "events_removed", "Records that retention removed.", self.removed),
            (gauge, "ring_bytes", "Bytes of records that waited in the ring.", waiting),
            (gauge, "lag_seconds", "How long the last batch waited.", self._recorder.lag),
            (gauge, "log_bytes", "The size of the audit log.", self._store.bytes_used()),
            (gauge, "log_failing", "1 if the last append failed.", self._recorder.failing),
            (gauge, "agents", "Live instances.", status.agents),
            (gauge, "enforcing", "1 if the sensor enforces.", status.enforcing),
            (gauge, "policy_rejected", "1 if the last reload failed.", bool(status.policy_error)),
        ]:
            yield kind(_PREFIX + name, text, value)
        for kind, name, text, values in [
            (gauge, "backlog", "Records still to send.", [e.backlog for e in self._exports]),
            (counter, "failures", "Failed attempts.", [e.failures for e in self._exports]),
            (counter, "rejected", "Records refused.", [e.sink.rejected for e in self._exports]),
        ]:
            family = kind(f"{_PREFIX}export_{name}", text, labels=["export"])
            for export, value in zip(self._exports, values, strict=True):
                family.add_metric([export.sink.name], value)
            yield family

    async def run(self) -> None:
        app = web.Application()
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/healthz", self._alive)
        app.router.add_get("/readyz", self._ready)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, self.listener).start()
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(self._registry), headers=headers)

    async def _alive(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, request: web.Request) -> web.Response:
        if self._status().enforcing:
            return web.Response(text="ok\n")
        return web.Response(text="not enforcing\n", status=503)
