"""`Assembly` on a thread of its own, with a real log and a make-believe kernel."""

import asyncio
import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ebpf_agent import paths
from ebpf_agent.assembly import Assembly, reporter, session, wards
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.store import Filter, Store
from ebpf_agent.deciders.question import Question
from ebpf_agent.policy.decider_schema import Decider
from tests.gateways import FakeGateway, RealGateway


class Host:
    """Stands for the registry, the enroller, the controls and the recorder."""

    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.instances, self.proved = {}, []
        self.frozen, self.killed = set(), set()
        self.tagged = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.store = self.do(Store, state_dir / "events.db")
        self._appended = asyncio.Event()
        self._running = None

    def submit(self, function, *args, **fields):
        async def call():
            result = function(*args, **fields)
            return await result if asyncio.iscoroutine(result) else result

        return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def do(self, function, *args, **fields):
        return self.submit(function, *args, **fields).result(30)

    def start(self, address, **config):
        self.assembly = Assembly(self, self, self, self, self.store, self.state_dir, "n1")
        self.configure(address, **config)
        self._running = self.do(lambda: self._loop.create_task(self.assembly.run()))

    def configure(self, address, **config):
        config = {"kind": "assembly", "address": address, "timeout": 20, "team": "t", **config}
        self.do(self.assembly.configure, {"aa": Decider.model_validate(config)})

    def stop(self):
        if running := self._running:
            self._running = None
            self.do(running.cancel)
            self.do(asyncio.wait, [running])
            assert running.cancelled(), repr(running.exception())

    def close(self):
        try:
            self.stop()
        finally:
            self.do(self.store.close)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def begin_asking(self, op="exec", target="/usr/bin/ls", args=("ls",), agent="lead@alice"):
        question = Question(
            agent=agent, instance="7f3a", rule="r", op=op, target=target, args=args, uid=1000
        )
        return self.submit(self.assembly.ask, "aa", question)

    def ask(self, *args, **fields):
        return self.begin_asking(*args, **fields).result(30)

    def events(self, op):
        return list(map(json.loads, self.store.query(Filter(ops=[op])).lines))

    def violate(self, count=1, **fields):
        fields = {"agent": "lead", "op": "read", "verdict": "deny", "rule": "r", **fields}
        now = time.time_ns()
        self.do(self.append, [Event(time=now, node="n1", **fields) for _ in range(count)])

    def assert_keeps_none(self, tokens, caplog):
        kept = [path.read_bytes() for path in self.state_dir.rglob("*") if path.is_file()]
        assert tokens and all(tokens)
        for token in tokens:
            assert token not in caplog.text and not any(token.encode() in each for each in kept)

    # The recorder

    def append(self, events):
        self.store.append(events)
        self._appended.set()
        self._appended.clear()

    def note(self, op, instance=None, **fields):
        if instance:
            fields |= {"agent": instance.id, "instance": instance.name}
            fields |= {"ancestors": instance.ancestors}
        self.append([Event(time=time.time_ns(), node="n1", op=op, **fields)])

    async def next_append(self):
        await self._appended.wait()

    # The enroller

    def prove(self, pid, pidfd, registration):
        assert f"Pid:\t{pid}\n" in Path(f"/proc/self/fdinfo/{pidfd}").read_text()
        self.proved.append((pid, registration))
        number = len(self.instances) + 1
        parent = next((i for i in self.instances.values() if i.id == registration.parent), None)
        self.instances[number] = SimpleNamespace(
            number=number,
            name=f"i{number}",
            id=registration.did,
            owner=0,
            registrations=(registration,),
            numbers=(*parent.numbers, number) if parent else (number,),
            ancestors=(*parent.ancestors, parent.name) if parent else (),
        )

    # The registry

    def is_tagged(self, pidfd):
        return self.tagged

    def family(self, numbers):
        return {n for n, each in self.instances.items() if set(numbers) & set(each.numbers)}

    def strike(self, numbers):
        self.killed |= self.family(numbers)

    async def kill(self, numbers):
        pass

    # The controls

    def info(self, instance, pids):
        return SimpleNamespace(frozen=instance.number in self.frozen)

    async def freeze(self, name, uid):
        self.note("freeze", self.instances[int(name[1:])])
        self.frozen |= self.family([int(name[1:])])

    def thaw(self, name, uid):
        self.frozen -= self.family([int(name[1:])])


@pytest.fixture
def host(tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setattr(paths, "INNER_DIR", tmp_path / "in")
    monkeypatch.setattr(wards, "POLL_INTERVAL", 0.05)
    monkeypatch.setattr(session, "SWEEP_INTERVAL", 0.1)
    monkeypatch.setattr(reporter, "PAUSE", 0.01)
    (tmp_path / "state").mkdir()
    host = Host(tmp_path / "state")
    yield host
    host.close()
    assert not [each for each in caplog.get_records("call") if each.exc_info]


@pytest.fixture
def fake():
    with FakeGateway() as gateway:
        yield gateway


@pytest.fixture
def real(tmp_path):
    with RealGateway(tmp_path / "gateway") as gateway:
        yield gateway
