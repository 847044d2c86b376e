"""What all kinds share, seen through a gateway and people that answer when they are told to."""

import asyncio
import subprocess
import sys

import pytest

from ebpf_agent.deciders import pool
from ebpf_agent.deciders.question import Answer, DeciderError
from ebpf_agent.policy.decider_schema import HUMAN
from tests.fake_deciders import World, in_loop, question

SECRET = "hunter" + "2"
APPROVED = Answer(True, approval="g1")


class Pool(World):
    def __init__(self, **config):
        super().__init__()
        self.pool = self.deciders(gate={"kind": "assembly", "address": "127.0.0.1:1", **config})

    def ask(self, *word, name="gate", **changes):
        return self.pool.ask(name, question(*word, **changes))

    async def waiting(self, *word, **changes):
        self.may_answer.clear()
        task = asyncio.create_task(self.ask(*word, **changes))
        await settle()
        return task

    async def is_sent(self, *word, **changes):
        self.gateway.clear()
        await self.ask(*word, **changes)
        return bool(self.gateway)

    async def abandon(self):
        (await self.waiting()).cancel()
        self.may_answer.set()
        await settle()


async def settle():
    for _ in range(8):
        await asyncio.sleep(0)


@in_loop
async def test_no_secret_goes_out_or_comes_back():
    it = Pool(cache=30)
    it.gateway_answer = Answer(False, f"saw token={SECRET}")
    for secret in SECRET, "another":
        assert (await it.ask(args=["x", "--password", secret])).reason == "saw token=[REDACTED]"
    # They look the same once redacted, and are still two questions.
    assert [asked.args for asked in it.gateway] == [["x", "--password", "[REDACTED]"]] * 2


@in_loop
async def test_the_cache(monkeypatch):
    monkeypatch.setattr(pool, "MAX_KEPT", 4)
    it = Pool(cache=30)
    it.gateway_answer = DeciderError("it is down")
    with pytest.raises(DeciderError, match=r"^The decider gate gave no answer: it is down\.$"):
        await it.ask()
    it.gateway_answer = Answer(True)
    assert (await it.ask()).lifetime == 30
    it.now = 20
    assert (await it.ask()).lifetime == 10
    assert it.counted == [("gate", "error", 0), ("gate", "allow", 0)]
    it.now = 30
    assert await it.is_sent()
    for changes in {"instance": "bb"}, {"rule": "other"}, {"marks": ["m"]}:
        assert await it.is_sent(**changes)
    assert not await it.is_sent()
    assert await it.is_sent("\udcff") and await it.is_sent()


@in_loop
async def test_equal_questions_share_a_request():
    it = Pool()
    first, *others = [await it.waiting() for _ in range(3)]
    first.cancel()
    it.may_answer.set()
    assert await asyncio.gather(*others) == [Answer(True)] * 2
    assert len(it.gateway) == len(it.counted) == 1
    assert await it.is_sent()


@in_loop
async def test_a_gateways_approval_is_for_one_use():
    it = Pool(cache=30)
    it.gateway_answer = APPROVED
    both = [await it.waiting(), await it.waiting()]
    it.may_answer.set()
    assert await asyncio.gather(*both) == [APPROVED] * 2
    assert len(it.gateway) == 2 and await it.is_sent()


@in_loop
async def test_retries_that_come_just_as_the_approval_does():
    it = Pool()
    it.gateway_answer = APPROVED
    (await it.waiting()).cancel()
    it.may_answer.set()
    assert await asyncio.gather(it.ask(), it.ask()) == [APPROVED] * 2
    assert len(it.gateway) == 2


@in_loop
async def test_an_unforeseen_failure_is_no_answer(caplog):
    it = Pool()
    it.gateway_answer = KeyError("oops")
    with pytest.raises(DeciderError, match="KeyError; see the daemon's log"):
        await it.ask()
    assert "oops" in caplog.text


@in_loop
async def test_an_answer_that_nobody_waited_for_serves_one_retry():
    it = Pool()
    it.gateway_answer = APPROVED
    await it.abandon()
    it.now = 599
    assert not await it.is_sent() and await it.is_sent()
    await it.abandon()
    it.now += 600
    assert await it.is_sent()


@in_loop
async def test_a_person_is_asked_each_time_and_sees_the_cancellation():
    it = Pool()
    args = ["--password", SECRET]
    first, second = [await it.waiting(name="human", args=args) for _ in range(2)]
    assert it.people == [(question(args=args), HUMAN)] * 2
    first.cancel()
    it.may_answer.set()
    assert (await second).approver == "alice"
    await it.ask(name="human", args=args)
    assert len(it.people) == 3 and first.cancelled()


@in_loop
async def test_on_error(monkeypatch):
    denying, escalating = Pool(on_error="deny", cache=30), Pool(on_error="human")
    denying.gateway_answer = escalating.gateway_answer = DeciderError("it is down")
    assert await denying.ask() == Answer(False, "The decider gate gave no answer: it is down.")
    assert await denying.is_sent()
    assert (await escalating.ask()).approver == "alice"
    monkeypatch.setattr(pool, "MAX_WAITING_PER_PARTY", 0)
    assert not (await denying.ask()).allowed
    with pytest.raises(DeciderError, match="questions waiting"):
        await escalating.ask()


@in_loop
async def test_sub_agents_share_one_bound():
    it = Pool()
    family = [{"instance": f"s{n}", "lineage": ("lead", f"lead/{n}")} for n in range(257)]
    waiting = [await it.waiting(**member) for member in family[:256]]
    waiting += [await it.waiting(n) for n in range(256)]
    for changes in family[256], {}:
        with pytest.raises(DeciderError, match="this agent has 256 questions waiting"):
            await it.ask(**changes)
    waiting.append(await it.waiting(instance="bb"))
    it.may_answer.set()
    assert all(answer.allowed for answer in await asyncio.gather(*waiting))
    assert await it.is_sent()


@in_loop
async def test_noisy_agents_leave_room_for_a_quiet_one(monkeypatch):
    monkeypatch.setattr(pool, "MAX_WAITING", 64)
    it = Pool()
    noise = [await it.waiting(n, instance=name) for name in "abc" for n in range(64)]
    quiet = await it.waiting(instance="quiet")
    it.may_answer.set()
    outcomes = await asyncio.gather(*noise, return_exceptions=True)
    assert (await quiet).allowed and len(it.gateway) <= 64
    assert "this agent has its share" in str(outcomes[-1])


@in_loop
async def test_closing_waits_only_for_questions_that_are_waited_for():
    it = Pool()
    (await it.waiting("abandoned")).cancel()
    asked = await it.waiting()
    closing = asyncio.create_task(it.pool.close())
    await settle()
    with pytest.raises(DeciderError, match="not in the present policy"):
        await it.ask("late")
    assert not closing.done()
    it.may_answer.set()
    await asyncio.gather(asked, closing)
    assert len(it.counted) == 1


def test_no_library_is_imported_before_it_is_needed():
    program = "import sys, ebpf_agent.deciders.pool; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"aiohttp", "cedarpy", "grpc"} & {*modules}
