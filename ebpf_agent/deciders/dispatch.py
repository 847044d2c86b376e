"""Gets questions to one decider: in turn, in batches, with retries, and within its timeout."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from ebpf_agent.deciders.client import BATCH_BYTES, Client, TransientError
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.policy.decider_schema import Decider

FIRST_PAUSE = 0.1  # before a retry; each further one is four times as long


def may_take(held: int, free: int) -> bool:
    """One party gets three quarters of a resource, the next as much of the rest, and so on.

    The last unit goes only to a party that holds none.
    """
    return held <= 3 * (free - 1)


class _BatchError(DeciderError):
    """The batch was refused, perhaps for another of its questions."""


@dataclass(eq=False, slots=True)
class _Ticket:
    party: str
    question: Question
    goes_alone: bool
    answer: asyncio.Future[Answer] = field(default_factory=asyncio.Future)
    flight: _Flight | None = None


@dataclass(slots=True)
class _Flight:
    task: asyncio.Task[None]
    awaited: int  # how many of its tickets are still waited for


class Dispatcher:
    """A question leaves at once if it may, so only those that had to wait form batches."""

    def __init__(self, client: Client, config: Decider) -> None:
        self._client, self._config = client, config
        self._queues: OrderedDict[str, dict[_Ticket, None]] = OrderedDict()  # next in turn first
        self._held: Counter[str] = Counter()
        self._flights: set[asyncio.Task[None]] = set()

    async def ask(self, party: str, question: Question) -> Answer:
        """Parties share the decider's concurrency fairly."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._config.timeout
        goes_alone, failures, cause = False, 0, ""
        try:
            async with asyncio.timeout_at(deadline):
                while True:
                    try:
                        return await self._wait(_Ticket(party, question, goes_alone))
                    except _BatchError:
                        goes_alone = True
                    except TransientError as error:
                        if failures == self._config.retries:
                            raise
                        cause = str(error)
                        pause = min(FIRST_PAUSE * 4**failures, (deadline - loop.time()) / 2)
                        failures += 1
                        await asyncio.sleep(pause)
        except TimeoutError:
            await asyncio.sleep(0)  # the client learns of the cancellation
            timeout = f"it timed out after {self._config.timeout:g}s"
            cause = cause or self._client.trouble
            raise DeciderError(f"{timeout}; {cause}" if cause else timeout) from None

    async def close(self) -> None:
        if self._flights:
            await asyncio.wait(self._flights)
        await self._client.close()

    async def _wait(self, ticket: _Ticket) -> Answer:
        self._queues.setdefault(ticket.party, {})[ticket] = None
        self._dispatch()
        try:
            return await ticket.answer
        finally:
            if not ticket.flight:
                self._dequeue(ticket)
            else:
                ticket.flight.awaited -= 1
                if not ticket.flight.awaited:
                    ticket.flight.task.cancel()

    def _dequeue(self, ticket: _Ticket) -> None:
        del self._queues[ticket.party][ticket]
        if not self._queues[ticket.party]:
            del self._queues[ticket.party]

    def _dispatch(self) -> None:
        while batch := self._next_batch():
            parties = Counter({ticket.party: 1 for ticket in batch})
            flight = _Flight(asyncio.create_task(self._send(batch)), len(batch))
            flight.task.add_done_callback(partial(self._landed, parties))
            self._flights.add(flight.task)
            self._held += parties
            for ticket in batch:
                ticket.flight = flight
                self._queues.move_to_end(ticket.party)
                self._dequeue(ticket)

    def _landed(self, parties: Counter[str], task: asyncio.Task[None]) -> None:
        self._flights.remove(task)
        self._held -= parties
        self._dispatch()

    def _next_batch(self) -> list[_Ticket]:
        if not (free := self._config.concurrency - len(self._flights)):
            return []
        candidates = (
            ticket
            for party, queue in self._queues.items()
            if may_take(self._held[party], free)
            for ticket in queue
            if not ticket.answer.done()
        )
        first = list(islice(candidates, self._config.batch))
        return first if len(first) < 2 else self._that_fit(first)

    def _that_fit(self, tickets: list[_Ticket]) -> list[_Ticket]:
        batch: dict[Hashable, _Ticket] = {}
        size = 0
        for ticket in tickets:
            key = self._client.batch_key(ticket.question)
            size += self._size(ticket)
            if batch and (size > BATCH_BYTES or key in batch):
                break
            batch[key] = ticket
        return list(batch.values())

    def _size(self, ticket: _Ticket) -> int:
        return BATCH_BYTES if ticket.goes_alone else self._client.bytes_in_batch(ticket.question)

    async def _send(self, batch: list[_Ticket]) -> None:
        outcomes: Sequence[Answer | Exception]
        try:
            if len(batch) == 1:
                outcomes = [await self._client.ask(batch[0].question)]
            else:
                outcomes = await self._client.ask_batch([ticket.question for ticket in batch])
        except Exception as error:
            is_final = len(batch) == 1 or isinstance(error, TransientError)
            outcomes = [error if is_final else _BatchError()] * len(batch)
        for ticket, outcome in zip(batch, outcomes, strict=True):
            if ticket.answer.done():
                continue
            if isinstance(outcome, Answer):
                ticket.answer.set_result(outcome)
            else:
                ticket.answer.set_exception(outcome)
