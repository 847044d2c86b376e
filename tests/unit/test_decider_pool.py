import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ebpf_agent.deciders import pool
from ebpf_agent.deciders.question import Answer, DeciderError, Question

SECRET = "hunter" + "2"
QUESTION = Question(
    agent="lead", instance="aa", rule="r", op="exec", target="/bin/x", args=["x"], uid=0
)


class Script:
    """A client that answers when it is told to, and a clock."""

    def __init__(self) -> None:
        self.asked: list[Question] = []
        self.may_answer = asyncio.Event()
        self.error: DeciderError | None = None
        self.closed = False
        self.now = 0.0

    async def ask(self, question: Question) -> Answer:
        self.asked.append(question)
        await self.may_answer.wait()
        if self.error:
            raise self.error
        return Answer(False, f"saw token={SECRET}")

    async def close(self) -> None:
        self.closed = True


@pytest.fixture
def script(monkeypatch: pytest.MonkeyPatch) -> Script:
    script = Script()
    monkeypatch.setitem(pool._KINDS, "agentguard", lambda address, timeout: script)
    return script


@pytest.fixture
def deciders(script: Script) -> pool.Deciders:
    config = SimpleNamespace(kind="agentguard", address="", timeout=1, cache=30)
    return pool.Deciders({"gate": config}, clock=lambda: script.now)


async def waiting(deciders: pool.Deciders, **changes: str) -> asyncio.Task[Answer]:
    task = asyncio.create_task(deciders.ask("gate", replace(QUESTION, **changes)))
    await asyncio.sleep(0)
    return task


def test_no_secret_goes_out_or_comes_back(script: Script, deciders: pool.Deciders) -> None:
    script.may_answer.set()
    for secret in SECRET, "another":
        question = replace(QUESTION, args=["x", "--password", secret])
        assert asyncio.run(deciders.ask("gate", question)).reason == "saw token=[REDACTED]"
    # They look the same once redacted, and are still two questions.
    assert [asked.args for asked in script.asked] == [["x", "--password", "[REDACTED]"]] * 2


def test_the_cache(
    script: Script, deciders: pool.Deciders, monkeypatch: pytest.MonkeyPatch
) -> None:
    def is_sent(**changes: str) -> bool:
        script.asked.clear()
        asyncio.run(deciders.ask("gate", replace(QUESTION, **changes)))
        return bool(script.asked)

    monkeypatch.setattr(pool, "MAX_CACHED", 3)
    script.may_answer.set()
    script.error = DeciderError("it is down")
    with pytest.raises(DeciderError, match="The decider gate gave no answer: it is down"):
        is_sent()
    script.error = None
    assert is_sent() and not is_sent()
    script.now = 30
    assert is_sent() and is_sent(instance="bb") and is_sent(rule="other") and not is_sent()
    assert is_sent(target="\udcff") and is_sent()


def test_equal_questions_share_a_request(script: Script, deciders: pool.Deciders) -> None:
    async def scenario() -> None:
        first, second = await waiting(deciders), await waiting(deciders)
        first.cancel()
        script.may_answer.set()
        assert not (await second).allowed
        assert len(script.asked) == 1

    asyncio.run(scenario())


def test_one_agent_cannot_crowd_out_another(
    script: Script, deciders: pool.Deciders, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(pool, "MAX_IN_FLIGHT_PER_INSTANCE", 1)
    monkeypatch.setattr(pool, "MAX_IN_FLIGHT", 2)

    async def scenario() -> None:
        first = await waiting(deciders)
        with pytest.raises(DeciderError, match="this agent has 1 questions waiting"):
            await deciders.ask("gate", replace(QUESTION, target="/bin/y"))
        second = await waiting(deciders, instance="bb")
        with pytest.raises(DeciderError, match="2 questions are waiting"):
            await deciders.ask("gate", replace(QUESTION, instance="cc"))
        script.may_answer.set()
        await asyncio.gather(first, second)
        await deciders.ask("gate", replace(QUESTION, target="/bin/y"))

    asyncio.run(scenario())


def test_closing_lets_questions_finish(script: Script, deciders: pool.Deciders) -> None:
    async def scenario() -> None:
        question = await waiting(deciders)
        closing = asyncio.create_task(deciders.close())
        await asyncio.sleep(0)
        with pytest.raises(DeciderError, match="not in the present policy"):
            await deciders.ask("gate", replace(QUESTION, target="/bin/y"))
        assert not script.closed
        script.may_answer.set()
        await asyncio.gather(question, closing)
        assert script.closed

    asyncio.run(scenario())
