"""Checkpoints, exports and metrics, around a real store and a ring in memory."""

import asyncio
import json
import os
import socket
import time
from contextlib import asynccontextmanager, closing, suppress
from functools import wraps

import aiohttp
import pytest
from aiohttp import web
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import SeverityNumber
from prometheus_client.parser import text_string_to_metric_families

from bench import ring
from ebpf_agent.abi import Action, Op
from ebpf_agent.api.backend import Status
from ebpf_agent.audit import exports, upkeep
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.records import Decoder
from ebpf_agent.audit.settings import Settings
from ebpf_agent.audit.store import Store
from ebpf_agent.errors import Error
from tests.logs import check, event, ids, stored, tamper

STATUS = Status("lsm", True, "n1", "9c1e", None, "", 1, 12, 3, 0, 7, "0.1.0", 1)
HOSTILE = "/é\x1b[2J\n\x7f\x9b\udcff"


@pytest.fixture(autouse=True)
def haste(monkeypatch):
    for name in "_PAUSE", "_FIRST_RETRY", "_LAST_RETRY":
        monkeypatch.setattr(exports, name, 0.01)
    for name in "_ROUND", "_SIZE_CHECK":
        monkeypatch.setattr(upkeep, name, 0.02)


class Node:
    """The daemon's use of the log."""

    def __init__(self, store, settings):
        self.store, self.sensor = store, ring.sensor()
        self.recorder = Recorder(self.sensor, store, Decoder("n1", {}, {}), "n1", lambda _: None)
        self.upkeep = upkeep.Upkeep(settings, store, self.recorder, lambda: STATUS)

    def happen(self, count=1, **fields):
        self.recorder.append([event(**{"time": time.time_ns()} | fields) for _ in range(count)])


@asynccontextmanager
async def running(path, **settings):
    with closing(Store(path)) as store:
        node = Node(store, Settings(**settings))
        task = asyncio.create_task(node.upkeep.run())
        yield node
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await node.upkeep.close()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Collector:
    """Parses requests with OpenTelemetry's own definitions, which refuse unknown fields."""

    def __init__(self):
        self.port, self.records, self.requests = free_port(), [], 0
        self.url = f"http://127.0.0.1:{self.port}"
        self.status = lambda body: 200

    async def __aenter__(self):
        app = web.Application(client_max_size=20 << 20)
        app.router.add_post("/v1/logs", self._receive)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _receive(self, request):
        body, self.headers = await request.text(), request.headers
        self.requests += 1
        if (status := self.status(body)) == 200:
            [self.logs] = json_format.Parse(body, ExportLogsServiceRequest()).resource_logs
            self.records += self.logs.scope_logs[0].log_records
        return web.json_response({}, status=status)

    @property
    def events(self):
        return [json.loads(record.body.string_value) for record in self.records]


@in_a_loop
async def test_checkpoints_follow_new_records_only(path):
    async with running(path) as node:
        node.happen(3)
        await until(lambda: node.store.size == 4)
        await asyncio.sleep(0.1)
        node.happen()
    with closing(Store(path)) as store:
        checkpoints = stored(store, ops=["checkpoint"])
    assert [(each["id"], each["records"]) for each in checkpoints] == [(4, 3), (6, 5)]
    assert check(path, *checkpoints) == (6, 0)


@in_a_loop
async def test_retention_runs_by_itself_and_is_recorded(path, small_segments):
    async with running(path, max_size=1 << 20) as node:
        node.happen(50, time=10**18)
        await until(lambda: ids(node.store, ops=["retention"]))
        node.happen(5000)
        await until(lambda: len(ids(node.store, ops=["retention"])) > 1)
    with closing(Store(path)) as store:
        notes = stored(store, ops=["retention"])
    assert [each["reason"] for each in notes[:2]] == [
        "They were too old.",
        "The log was too large.",
    ]
    assert sum(each["removed"] for each in notes) == check(path).removed


@in_a_loop
async def test_a_clock_step_removes_nothing(path, monkeypatch):
    async with running(path) as node:
        node.happen()
        node.store.index_before(2**63)
        later = time.time_ns() + 400 * 86400 * 10**9
        monkeypatch.setattr(time, "time_ns", lambda: later)
        await asyncio.sleep(0.1)
    assert check(path).removed == 0


@in_a_loop
async def test_what_could_not_be_stored_becomes_a_gap(path):
    async with running(path) as node:
        node.happen()
        tamper(path, "CREATE TRIGGER t BEFORE INSERT ON head BEGIN SELECT raise(ABORT, 'no'); END")
        node.sensor.ring.load([ring.record(Op.READ, b"/%d" % number) for number in range(5)])
        node.recorder.flush()
        await asyncio.sleep(0.1)
        tamper(path, "DROP TRIGGER t")
        await until(lambda: ids(node.store, ops=["gap"]))
        assert [each["count"] for each in stored(node.store, ops=["gap"])] == [5]
    assert check(path) == (3, 0)


@in_a_loop
async def test_records_from_the_ring_are_redacted(path):
    secret = b"/tmp/ghp_" + b"a1B2" * 9
    async with running(path) as node:
        records = [ring.record(Op.READ, b"/a", program=secret), ring.record(Op.READ, secret)]
        node.sensor.ring.load(records)
        node.recorder.flush()
        first, second = stored(node.store)
    assert (first["target"], first["program"], second["target"]) == ("/a", *["/tmp/[REDACTED]"] * 2)


@in_a_loop
async def test_otlp_resumes_after_outages_and_restarts(path):
    collector = Collector()
    settings = {"otlp_endpoint": collector.url, "otlp_headers": (("X-Team", "a"),)}
    async with running(path, **settings) as node:
        async with collector:
            node.happen(agent=HOSTILE, target=HOSTILE, verdict="deny")
            await until(lambda: len(collector.records) == 2)
            collector.status = lambda body: 503
            node.happen(1500)
            await until(lambda: collector.requests > 4)
            collector.status = lambda body: 200
            await until(lambda: node.store.position("export otlp") == 1503)
        node.happen(10)
    async with collector, running(path, **settings) as node:
        node.happen()
    with closing(Store(path)) as store:
        assert collector.events == stored(store)
    first, headers = collector.records[0], collector.headers
    assert first.severity_number == SeverityNumber.SEVERITY_NUMBER_ERROR
    assert abs(first.time_unix_nano - time.time_ns()) < 600 * 10**9
    assert collector.logs.resource.attributes[1].value.string_value == "n1"
    assert (headers["X-Team"], headers["Content-Type"]) == ("a", "application/json")
    assert check(path, *(each for each in collector.events if each["op"] == "checkpoint")).records


@in_a_loop
async def test_otlp_skips_a_record_only_if_that_record_is_what_is_refused(path):
    def answer(body):  # the whole endpoint refuses until it has been asked a few times
        is_down = collector.requests < 10 or (collector.requests < 30 and "[]" in body)
        return 400 if is_down or "poison" in body else 200

    async with Collector() as collector, running(path, otlp_endpoint=collector.url) as node:
        collector.status = answer
        for target in "/a", "/poison", "/b":
            node.happen(target=target)
        await until(lambda: node.store.position("export otlp") >= 3)
    assert [each["target"] for each in collector.events if each["op"] == "read"] == ["/a", "/b"]


@in_a_loop
async def test_a_stuck_reader_of_stdout_holds_up_nothing_and_misses_nothing(path, monkeypatch):
    reader, writer = os.pipe()
    monkeypatch.setattr(upkeep, "Stream", lambda _: exports.Stream(writer))
    with os.fdopen(reader, "rb") as output:
        async with running(path, export_stdout=True) as node:
            for _ in range(10):
                node.happen(200, target=HOSTILE)
                await asyncio.sleep(0.01)
            reading = asyncio.create_task(asyncio.to_thread(output.read))
            await until(lambda: node.store.position("export stdout") > 2000)
        async with running(path, export_stdout=True) as node:
            node.happen()
        os.close(writer)
        text = (await reading).decode()
    assert text.replace("\n", "").isprintable()
    with closing(Store(path)) as store:
        assert list(map(json.loads, text.splitlines())) == stored(store)


@in_a_loop
async def test_metrics_and_probes(path):
    address = "127.0.0.1", free_port()
    settings = {"metrics_address": address, "otlp_endpoint": Collector().url}
    async with (
        running(path, **settings) as node,
        aiohttp.ClientSession(f"http://127.0.0.1:{address[1]}") as http,
    ):
        node.sensor.ring.load([ring.record(Op.READ, b"/key", action=Action.DENY)] * 3)
        node.recorder.flush()
        for number in range(100):
            node.upkeep.count_answer(f"gate{number}", "deny", 0.5)
        assert [(await http.get(f"/{probe}z")).status for probe in ("health", "ready")] == [200] * 2
        text = await (await http.get("/metrics")).text()
        with pytest.raises(Error, match="in use"):
            Node(node.store, Settings(**settings))
    found = {
        " ".join((sample.name.removeprefix("ebpf_agent_"), *sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert found["events_total true read deny"] == 3
    assert (found["events_lost_total"], found["agents"]) == (7, 3)
    assert found["decider_seconds_sum gate0 deny"] == 0.5
    assert found["decider_seconds_count other deny"] == 36
    assert found["export_backlog otlp"] >= 1 and found["lag_seconds"] > 0
