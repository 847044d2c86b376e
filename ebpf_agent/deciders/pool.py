"""The deciders of one policy, and what all kinds share: redaction, caching and limits."""

import asyncio
import hashlib
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ebpf_agent.audit.redact import redact
from ebpf_agent.deciders.dispatch import Dispatcher, may_take
from ebpf_agent.deciders.kinds import make_client
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.errors import Error, InputError
from ebpf_agent.policy.decider_schema import HUMAN, Decider

MAX_WAITING = 4096
MAX_WAITING_PER_PARTY = 256
MAX_KEPT = 4096  # cached answers, and as many unclaimed ones
UNCLAIMED_SECONDS = 600
MAX_REASON = 1024  # characters

log = logging.getLogger(__name__)


class Surroundings(NamedTuple):
    """What outlasts a policy."""

    ask_person: Callable[[Question, Decider], Awaitable[Answer]]
    ask_gateway: Callable[[str, Question], Awaitable[Answer]]
    count_answer: Callable[[str, str, float], None]


class _Key(NamedTuple):
    decider: str
    digest: bytes  # of the whole unredacted question, so that nothing kept holds a secret


class _Kept(NamedTuple):
    answer: Answer
    until: float


@dataclass(slots=True)
class _Request:
    task: asyncio.Task[Answer | DeciderError]
    waiters: int = 0


class _RefusedError(DeciderError):
    """The decider was not even asked."""


class Deciders:
    """Belongs to one event loop. Nothing connects before the first question."""

    def __init__(
        self,
        configs: Mapping[str, Decider],
        surroundings: Surroundings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._configs = {"human": HUMAN, **configs}
        self._surroundings, self._clock = surroundings, clock
        self._dispatchers: dict[str, Dispatcher] = {}
        self._preparing = asyncio.Lock()
        self._cached: OrderedDict[_Key, _Kept] = OrderedDict()
        self._unclaimed: OrderedDict[_Key, _Kept] = OrderedDict()
        self._requests: dict[_Key, _Request] = {}
        self._load: Counter[str] = Counter()
        self._closed = False

    async def prepare(self) -> None:
        """Imports, reads files and starts commands. After an `InputError` it is closed."""
        for name, config in self._configs.items():
            try:
                if config.kind not in ("human", "assembly"):
                    await self._prepare(name)
            except InputError as error:
                await self.close()
                raise InputError(f"The decider {name} can't be used. {error}") from error

    async def ask(self, name: str, question: Question) -> Answer:
        """Raises `DeciderError` on a timeout, outage or overload, unless `on_error` says else."""
        if self._closed or not (config := self._configs.get(name)):
            raise _no_answer(name, "it is not in the present policy")
        if config.kind == "human":
            return await self._ask_person(question, config)
        try:
            answer = await self._ask_machine(name, question)
        except DeciderError as error:
            if config.on_error == "deny":
                return Answer(False, str(error))
            # Otherwise an agent could get round a decider by flooding it.
            if config.on_error != "human" or isinstance(error, _RefusedError):
                raise
        else:
            if not answer.needs_person:
                return answer
        person = self._configs["human"] if self._configs["human"].kind == "human" else HUMAN
        return await self._ask_person(question, person)

    async def close(self) -> None:
        """Lets the questions that are waited for finish, then disconnects."""
        self._closed = True
        for request in self._requests.values():
            self._abandon(request)
        while self._requests:
            await asyncio.wait([request.task for request in self._requests.values()])
        async with self._preparing:
            while self._dispatchers:
                await self._dispatchers.popitem()[1].close()

    async def _prepare(self, name: str) -> Dispatcher:
        async with self._preparing:
            if name not in self._dispatchers:
                client = await asyncio.to_thread(make_client, self._configs[name])
                await client.start()
                self._dispatchers[name] = Dispatcher(client, self._configs[name])
            return self._dispatchers[name]

    async def _ask_person(self, question: Question, config: Decider) -> Answer:
        return replace(await self._surroundings.ask_person(question, config), lifetime=0)

    async def _ask_machine(self, name: str, question: Question) -> Answer:
        key = _Key(name, hashlib.sha256(ascii(question).encode()).digest())
        while True:
            unclaimed = self._unclaimed.pop(key, None)
            if (cached := self._cached.get(key)) and (left := cached.until - self._clock()) > 0:
                return replace(cached.answer, lifetime=left)
            if unclaimed and self._clock() < unclaimed.until:
                return unclaimed.answer
            request = self._requests.get(key) or self._start(key, question)
            if request.task.done():  # its answer is taken, and it is about to be removed
                await asyncio.sleep(0)
                continue
            answer = await self._join(request)
            is_first = self._unclaimed.pop(key, None)
            if not answer.approval:
                return replace(answer, lifetime=self._configs[name].cache)
            if is_first or not answer.allowed:  # an approval is for one use
                return answer

    async def _join(self, request: _Request) -> Answer:
        request.waiters += 1
        try:
            # Others, or a retry, may want the answer, so a cancelled caller must not end it.
            outcome = await asyncio.shield(request.task)
        finally:
            request.waiters -= 1
            self._abandon(request)
        if isinstance(outcome, DeciderError):
            raise outcome
        return outcome

    def _abandon(self, request: _Request) -> None:
        if self._closed and not request.waiters:
            request.task.cancel()

    def _start(self, key: _Key, question: Question) -> _Request:
        party = _party(question)
        if self._load[party] >= MAX_WAITING_PER_PARTY:
            cause = f"this agent has {MAX_WAITING_PER_PARTY} questions waiting"
            raise _no_answer(key.decider, cause, _RefusedError)
        if not may_take(self._load[party], MAX_WAITING - len(self._requests)):
            cause = f"{len(self._requests)} questions are waiting, and this agent has its share"
            raise _no_answer(key.decider, cause, _RefusedError)

        def finish(_: object) -> None:
            del self._requests[key]
            self._load[party] -= 1
            if not self._load[party]:
                del self._load[party]

        self._load[party] += 1
        request = self._requests[key] = _Request(asyncio.create_task(self._request(key, question)))
        request.task.add_done_callback(finish)
        return request

    async def _request(self, key: _Key, question: Question) -> Answer | DeciderError:
        """Returns its error, since nobody may be left to catch it."""
        name, started = key.decider, self._clock()
        try:
            answer = await self._send(name, question.redacted())
        except Exception as error:
            self._surroundings.count_answer(name, "error", self._clock() - started)
            if isinstance(error, Error):
                return _no_answer(name, str(error))
            log.exception("asking the decider %s failed", name)
            return _no_answer(name, f"{type(error).__name__}; see the daemon's log")
        now = self._clock()
        self._surroundings.count_answer(name, "allow" if answer.allowed else "deny", now - started)
        answer = replace(answer, reason=_recordable(answer.reason), lifetime=0)
        _keep(self._unclaimed, key, _Kept(answer, now + UNCLAIMED_SECONDS))
        if (lifetime := self._configs[name].cache) and not answer.approval:
            _keep(self._cached, key, _Kept(answer, now + lifetime))
        return answer

    async def _send(self, name: str, question: Question) -> Answer:
        if self._configs[name].kind == "assembly":
            return await self._surroundings.ask_gateway(name, question)
        dispatcher = self._dispatchers.get(name) or await self._prepare(name)
        return await dispatcher.ask(_party(question), question)


def _party(question: Question) -> str:
    """Who is held to one share: an instance, or all the sub-agents of one agent together."""
    return f"{question.lineage[0]}/" if len(question.lineage) > 1 else question.instance


def _keep(answers: OrderedDict[_Key, _Kept], key: _Key, kept: _Kept) -> None:
    answers[key] = kept
    answers.move_to_end(key)
    if len(answers) > MAX_KEPT:
        answers.popitem(last=False)


def _no_answer(name: str, cause: str, kind: type[DeciderError] = DeciderError) -> DeciderError:
    return kind(f"The decider {name} gave no answer: {_recordable(cause).strip().rstrip('.')}.")


def _recordable(reason: str) -> str:
    return redact(reason[:MAX_REASON])
