"""Questions that wait for a person.

A request outlives the operation that raised it, because an agent's tools give up sooner than people
answer. Its answer then waits for the retry.
"""

import asyncio
import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ebpf_agent.audit.redact import redact
from ebpf_agent.deciders.approvals_people import Person
from ebpf_agent.deciders.approvals_view import Approval
from ebpf_agent.deciders.notify import Notifier
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.errors import Error, ForbiddenError, InputError, NotFoundError
lazy from ebpf_agent.agents.instance import Instance
lazy from ebpf_agent.policy.decider_schema import Decider

UNANSWERED_LIFE = 3600  # seconds for which a request stays once no operation waits for it
UNUSED_LIFE = 900  # seconds for which an answer waits for the retry
SEARCH_TIME = 2  # seconds for which an exec's refusal is repeated
MAX_GRANT_DAYS = 30
MAX_PER_AGENT = 256  # unanswered requests of an instance and its sub-agents together
MAX_UNANSWERED = 2048
MAX_REASON = 1024  # characters


@dataclass(eq=False)
class _Request:
    id: str
    digest: bytes
    question: Question  # redacted
    instance: Instance
    config: Decider
    asked: int = field(default_factory=time.time_ns)
    state: str = "waiting"
    held: int = 0
    answer: Answer | None = None
    reusable: bool = False
    failure: str = ""  # why it expired
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # by an answer or a failure
    expires: int | None = None
    timer: asyncio.TimerHandle | None = None

    @property
    def tree(self) -> int:
        """What limits are counted by, so that starting sub-agents gains nothing."""
        return self.instance.numbers[0]

    def may_be_decided_by(self, person: Person) -> bool:
        return person.may_decide(self.config.approvers, self.instance.owner)

    def may_be_seen_by(self, person: Person) -> bool:
        return person.uid == self.instance.owner or self.may_be_decided_by(person)

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = self.expires = None

    def view(self, person: Person | None = None) -> Approval:
        question = self.question
        return Approval(
            id=self.id,
            state=self.state,
            agent=question.agent,
            instance=question.instance,
            lineage=question.lineage,
            user=question.user,
            op=question.op,
            target=question.target,
            args=question.args,
            cwd=question.cwd,
            program=question.program,
            rule=question.rule,
            reason=question.reason,
            marks=question.marks,
            asked=self.asked,
            held=self.held,
            expires=self.expires,
            approver=self.answer.approver if self.answer else None,
            reusable=self.reusable,
            may_decide=bool(person and self.may_be_decided_by(person)),
        )


class Approvals:
    """Belongs to one event loop."""

    def __init__(
        self, node: str, instances: Mapping[int, Instance], note: Callable[..., None]
    ) -> None:
        """`note` is `Recorder.note`."""
        self._instances, self._note = instances, note
        self._notifier = Notifier(node)
        self._requests: dict[bytes, _Request] = {}  # by digest, oldest first
        self._refusals: dict[bytes, Answer | DeciderError] = {}  # of the latest execs
        self._closed = False

    # The agent's side

    async def ask(self, question: Question, config: Decider) -> Answer:
        """Takes the unredacted question. Cancelled when the operation no longer waits.

        The answer must not be cached or shared: each operation comes here for its own.
        """
        digest = _digest(question)
        request = self._current(digest)
        outcome = None if request and request.answer else self._refusals.get(digest)
        if not outcome:
            outcome = await self._outcome(digest, question, config)
            if question.op == "exec" and not (isinstance(outcome, Answer) and outcome.allowed):
                # A search of PATH goes on after EACCES, and finds /usr/bin/x again as /bin/x.
                self._refusals[digest] = outcome
                asyncio.get_running_loop().call_later(SEARCH_TIME, self._refusals.pop, digest, None)
        if isinstance(outcome, DeciderError):
            raise DeciderError(str(outcome))
        return outcome

    async def _outcome(
        self, digest: bytes, question: Question, config: Decider
    ) -> Answer | DeciderError:
        deadline = asyncio.get_running_loop().time() + config.timeout
        while True:
            request = self._current(digest) or self._open(digest, question, config)
            if not request.settled.is_set():
                await self._wait(request, deadline)
            if not request.settled.is_set():
                return DeciderError(
                    f"nobody answered request {request.id} in time; try again once it is approved"
                )
            if request.failure or not request.answer:
                raise DeciderError(request.failure)
            # A no is for all that waited. A yes may have been used or revoked since it woke us.
            if self._is_listed(request) or not request.answer.allowed:
                if not request.reusable:
                    self._forget(request)
                return request.answer

    async def _wait(self, request: _Request, deadline: float) -> None:
        if not request.held:
            request.stop_timer()
            self._record(request, "waiting", request.question.reason)
        request.held += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await request.settled.wait()
        finally:
            request.held -= 1
            if not request.held and not request.settled.is_set():
                self._expire_in(request, UNANSWERED_LIFE, "nobody answered")

    def _current(self, digest: bytes) -> _Request | None:
        request = self._requests.get(digest)
        # Timers stand still while the host sleeps.
        if request and request.expires and request.expires <= time.time_ns():
            self._expire(request, "its time ran out")
            return None
        return request

    def _open(self, digest: bytes, question: Question, config: Decider) -> _Request:
        if self._closed:
            raise DeciderError("the daemon is stopping")
        named = (each for each in self._instances.values() if each.name == question.instance)
        if not (instance := next(named, None)):
            raise DeciderError("the agent has ended")
        request = _Request(self._new_id(), digest, question.redacted(), instance, config)
        self._make_room(request.tree)
        self._requests[digest] = request
        self._notifier.announce(replace(request.view(), held=1), config, request.tree)
        return request

    def _new_id(self) -> str:
        taken = {request.id for request in self._requests.values()}
        while (id := secrets.token_hex(4)) in taken:
            pass
        return id

    def _make_room(self, tree: int) -> None:
        """At a limit it is the noisiest agent that loses a request."""
        unanswered: defaultdict[int, list[_Request]] = defaultdict(list, {tree: []})
        for request in self._requests.values():
            if not request.answer:
                unanswered[request.tree].append(request)
        own = unanswered[tree]
        if len(own) < MAX_PER_AGENT and sum(map(len, unanswered.values())) < MAX_UNANSWERED:
            return
        noisiest = max(unanswered.values(), key=len)  # its own, in a tie
        oldest = min(noisiest, key=lambda request: bool(request.held))
        if oldest.held and noisiest is own:
            raise DeciderError(f"this agent has {len(own)} requests waiting for a person")
        self._expire(oldest, "too many requests were waiting")

    # The person's side

    def listed(self, person: Person) -> list[Approval]:
        return [r.view(person) for r in self._requests.values() if r.may_be_seen_by(person)]

    def approve(self, id: str, person: Person, seconds: float | None = None) -> Approval:
        """Allows one operation, or all equal ones for so many seconds."""
        if seconds is not None and not 0 < seconds <= MAX_GRANT_DAYS * 86400:
            raise InputError(f"an approval lasts more than 0s, and at most {MAX_GRANT_DAYS}d")
        request = self._unanswered(id, person)
        request.reusable = seconds is not None
        self._answer(request, True, f"Approved by {person.name}.", person, seconds or UNUSED_LIFE)
        return request.view(person)

    def reject(self, id: str, person: Person, reason: str = "") -> Approval:
        if len(reason) > MAX_REASON:
            raise InputError(f"a reason has at most {MAX_REASON} characters")
        request = self._unanswered(id, person)
        ending = f": {redact(reason.strip())}" if reason.strip() else "."
        self._answer(request, False, f"Rejected by {person.name}{ending}", person, UNUSED_LIFE)
        return request.view(person)

    def revoke(self, id: str, person: Person) -> Approval:
        request = self._decidable(id, person)
        if not request.answer:
            raise Error(f"request {id} has no answer to revoke; use `ebpf-agent reject {id}`")
        self._forget(request)
        self._record(request, "revoked", f"Revoked by {person.name}.", approver=person.name)
        return request.view(person)

    def _decidable(self, id: str, person: Person) -> _Request:
        request = next((each for each in self._requests.values() if each.id == id), None)
        if not request or not request.may_be_seen_by(person):
            raise NotFoundError(
                f"there is no request {id!r}; it may have been used or have expired. "
                "`ebpf-agent approvals` lists the present ones"
            )
        if not request.may_be_decided_by(person):
            approvers = request.config.approvers
            who = ", ".join(["root", *approvers.users, *(f"group {g}" for g in approvers.groups)])
            raise ForbiddenError(f"only these may decide request {id}: {who}")
        return request

    def _unanswered(self, id: str, person: Person) -> _Request:
        request = self._decidable(id, person)
        if request.answer:
            raise Error(
                f"request {id} is already {request.state} by {request.answer.approver}; "
                f"`ebpf-agent revoke {id}` takes that back"
            )
        return request

    def _answer(
        self, request: _Request, allowed: bool, reason: str, person: Person, life: float
    ) -> None:
        request.answer = Answer(allowed, reason, approval=request.id, approver=person.name)
        request.settled.set()
        self._expire_in(request, life, "its time ran out" if request.reusable else "no retry came")
        grant = {"seconds": life} if request.reusable else {}
        state = "approved" if allowed else "rejected"
        self._record(request, state, reason, approver=person.name, **grant)

    # Endings

    def dismiss(self, instances: Collection[Instance]) -> None:
        """These have ended."""
        numbers = {instance.number for instance in instances}
        for request in [r for r in self._requests.values() if r.instance.number in numbers]:
            self._expire(request, "the agent has ended")

    def policy_changed(self) -> None:
        """The digest of the policy in force is another, and so may be its rules and approvers."""
        for request in list(self._requests.values()):
            self._expire(request, "the policy has changed")

    async def close(self) -> None:
        """The daemon is stopping."""
        self._closed = True
        for request in list(self._requests.values()):
            self._expire(request, "the daemon is stopping")
        await self._notifier.close()

    def _expire_in(self, request: _Request, seconds: float, cause: str) -> None:
        request.stop_timer()
        request.expires = time.time_ns() + round(seconds * 1e9)
        request.timer = asyncio.get_running_loop().call_later(seconds, self._expire, request, cause)

    def _expire(self, request: _Request, cause: str) -> None:
        self._forget(request)
        request.failure = cause
        request.settled.set()
        self._record(request, "expired", f"{cause.capitalize()}.")

    def _forget(self, request: _Request) -> None:
        request.stop_timer()
        if self._is_listed(request):
            del self._requests[request.digest]

    def _is_listed(self, request: _Request) -> bool:
        return self._requests.get(request.digest) is request

    def _record(self, request: _Request, state: str, reason: str, **more: object) -> None:
        request.state, question = state, request.question
        more = {"approval": request.id, "state": state, "operation": question.op, **more}
        more |= {"args": list(question.args)} if question.args else {}
        more |= {"cwd": question.cwd} if question.cwd else {}
        self._note(
            "approval",
            request.instance,
            uid=question.uid,
            program=question.program,
            target=question.target,
            rule=question.rule,
            reason=reason,
            more=more,
        )


def _digest(question: Question) -> bytes:
    """Of all that was asked, secrets included: two tokens are two questions.

    The reason is left out, since a decider that passes a question on may word it anew each time.
    """
    return hashlib.sha256(ascii(replace(question, reason="")).encode()).digest()
