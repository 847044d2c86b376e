"""The deciders of one policy, and what all kinds share: redaction, caching and limits."""

import asyncio
import hashlib
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ebpf_agent.audit.redact import redact
from ebpf_agent.deciders.agentguard import AgentguardClient
from ebpf_agent.deciders.question import Answer, DeciderError, Question

if TYPE_CHECKING:
    from ebpf_agent.policy.decider_schema import Decider

MAX_IN_FLIGHT = 1024
MAX_IN_FLIGHT_PER_INSTANCE = 128
MAX_CACHED = 4096
MAX_REASON = 1024  # characters


class Client(Protocol):
    """One kind of decider. It is given redacted questions and keeps to its own timeout."""

    async def ask(self, question: Question) -> Answer: ...

    async def close(self) -> None: ...


_KINDS: dict[str, Callable[[str, float], Client]] = {"agentguard": AgentguardClient}


class Surroundings(NamedTuple):
    """What outlasts a policy."""

    ask_person: Callable[[Question, "Decider"], Awaitable[Answer]]
    ask_gateway: Callable[[str, Question], Awaitable[Answer]]
    count_answer: Callable[[str, str, float], None]


class _Key(NamedTuple):
    decider: str
    instance: str
    digest: bytes  # of the whole unredacted question, so that the cache holds no secret


class Deciders:
    """Belongs to one event loop. Nothing connects before the first question."""

    def __init__(
        self,
        configs: Mapping[str, "Decider"],
        surroundings: Surroundings | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._configs = configs
        self._clock = clock
        self._clients: dict[str, Client] = {}
        self._cache: OrderedDict[_Key, tuple[float, Answer]] = OrderedDict()
        self._in_flight: dict[_Key, asyncio.Task[Answer]] = {}
        self._load: Counter[str] = Counter()
        self._closed = False

    async def ask(self, name: str, question: Question) -> Answer:
        """Raises `DeciderError` on a timeout, outage or overload, none of which is cached."""
        key = _Key(name, question.instance, hashlib.sha256(ascii(question).encode()).digest())
        if (cached := self._cache.get(key)) and self._clock() < cached[0]:
            return cached[1]
        request = self._in_flight.get(key) or self._start(key, question)
        # Others may be waiting for the same request, so a cancelled caller must not end it.
        return await asyncio.shield(request)

    async def close(self) -> None:
        """Lets the questions in flight finish, then disconnects."""
        self._closed = True
        if self._in_flight:
            await asyncio.wait(self._in_flight.values())
        while self._clients:
            await self._clients.popitem()[1].close()

    def _start(self, key: _Key, question: Question) -> asyncio.Task[Answer]:
        if self._closed or key.decider not in self._configs:
            raise _no_answer(key, "it is not in the present policy")
        if self._load[key.instance] >= MAX_IN_FLIGHT_PER_INSTANCE:
            raise _no_answer(key, f"this agent has {MAX_IN_FLIGHT_PER_INSTANCE} questions waiting")
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            raise _no_answer(key, f"{MAX_IN_FLIGHT} questions are waiting")
        self._load[key.instance] += 1
        request = self._in_flight[key] = asyncio.create_task(self._request(key, question))
        return request

    async def _request(self, key: _Key, question: Question) -> Answer:
        try:
            answer = await self._client(key.decider).ask(question.redacted())
        except DeciderError as error:
            raise _no_answer(key, str(error)) from error
        finally:
            del self._in_flight[key]
            self._load[key.instance] -= 1
            if not self._load[key.instance]:
                del self._load[key.instance]
        answer = Answer(answer.allowed, _recordable(answer.reason))
        self._remember(key, answer)
        return answer

    def _client(self, name: str) -> Client:
        if name not in self._clients:
            config = self._configs[name]
            self._clients[name] = _KINDS[config.kind](config.address, config.timeout)
        return self._clients[name]

    def _remember(self, key: _Key, answer: Answer) -> None:
        if lifetime := self._configs[key.decider].cache:
            self._cache[key] = (self._clock() + lifetime, answer)
            self._cache.move_to_end(key)
            if len(self._cache) > MAX_CACHED:
                self._cache.popitem(last=False)


def _no_answer(key: _Key, cause: str) -> DeciderError:
    return DeciderError(f"The decider {key.decider} gave no answer: {_recordable(cause)}.")


def _recordable(reason: str) -> str:
    return redact(reason[:MAX_REASON])
