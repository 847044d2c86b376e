"""When the ring is read: in a burst, and when little happens."""

import asyncio
import os
from contextlib import closing, suppress

import pytest

from bench import ring
from ebpf_agent.abi import RING_SIZE, Action, Op
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.records import Decoder
from ebpf_agent.audit.store import Store
from tests.logs import stored

TARGETS = [f"/{number}/{'a.' * 1500}" for number in range(RING_SIZE // 3200)]


class KilledError(Exception):
    pass


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "events.db")) as store:
        yield store


@pytest.fixture
def sensor():
    sensor = ring.sensor()
    sensor.ring.load([ring.record(Op.READ, target.encode()) for target in TARGETS])
    return sensor


def recorder(sensor, store):
    return Recorder(sensor, store, Decoder("n1", {}, {}), "n1", lambda _: None)


def test_room_is_made_before_anything_is_stored(sensor, store):
    waiting, first = [], recorder(sensor, store)
    first.before_decoding = lambda: waiting.append(sensor.ring.end - sensor.ring.start)
    first.flush()
    assert RING_SIZE / 3 < waiting[0] <= RING_SIZE / 2
    assert [each["target"] for each in stored(store)] == TARGETS
    assert (first.waiting, recorder(sensor, store).lost) == (0, 0)


def test_what_a_killed_daemon_had_in_hand_is_counted(sensor, store):
    def die_later():
        if first.stored:
            raise KilledError

    first = recorder(sensor, store)
    first.before_decoding = die_later
    with pytest.raises(KilledError):
        first.flush()
    recorder(sensor, store).flush()
    *events, gap = stored(store)
    assert gap["op"] == "gap" and 0 < gap["count"] == len(TARGETS) - len(events)


@pytest.mark.parametrize(
    ("last", "linger", "expected"),
    [
        (ring.record(Op.READ, b"/b"), 1000, 0),
        (ring.record(Op.READ, b"/b"), 0.1, 2),
        (ring.record(Op.READ, b"/b", action=Action.REVIEW), 1000, 2),
        (ring.record(Op.MARK, b"/b"), 1000, 2),
    ],
    ids=["allowed", "overdue", "review", "mark"],
)
def test_only_allowed_operations_wait_for_company(store, monkeypatch, last, linger, expected):
    async def run():
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await recorder(sensor, store).run()

    monkeypatch.setattr("ebpf_agent.audit.recorder.LINGER", linger)
    sensor = ring.sensor()
    sensor.ring.load([ring.record(Op.READ, b"/a"), last])
    sensor.ring.fd = os.eventfd(1)
    asyncio.run(run())
    os.close(sensor.ring.fd)
    assert len(stored(store)) == expected
