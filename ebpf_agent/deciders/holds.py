"""`ask`: the kernel holds an operation, so ask its deciders and tell the kernel their answer."""

import asyncio
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from socket import socket

from ebpf_agent.abi import Plea, PleaKind
from ebpf_agent.agents import connections, processes
from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.parking import Parking
from ebpf_agent.agents.registry import Registry
from ebpf_agent.audit.event import Event
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.records import Decoder
from ebpf_agent.deciders.asking import TOO_LONG, credit, question_about, reason_for_no
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.kernel.generations import Generations
from ebpf_agent.kernel.pleas import Pleas
from ebpf_agent.policy.model import RuleInfo

MAX_HOLDS = 1024  # of one tree
UNPARKED_SECONDS = 5  # for which a thread that can't be parked may spin
RETRY_SECONDS = 300  # for which a yes waits for the retry of what could not be held
_CROWD = 3
_WATCH_AFTER = 0.02  # seconds; most answers come sooner

_ENDED = "The process ended while it waited for an answer."
_UNPARKED = "A traced process can't wait any longer. The answer will serve a retry."

Ask = Callable[[str, Question], Awaitable[Answer]]

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Hold:
    plea: Plea
    event: Event
    instance: Instance
    rules: list[RuleInfo]
    task: asyncio.Task[None] = field(init=False)
    cleanup: ExitStack = field(default_factory=ExitStack)
    answered: bool = False
    unparked: bool = False

    @property
    def waiter(self) -> tuple[int, ...]:
        """Each has one question at a time."""
        plea = self.plea
        if plea.kind == PleaKind.UNHELD:
            return (plea.question,)
        return plea.thread, plea.cookie


class Holds:
    def __init__(
        self,
        pleas: Pleas,
        registry: Registry,
        generations: Generations,
        decoder: Decoder,
        recorder: Recorder,
        ask: Ask,
    ) -> None:
        self._pleas, self._registry, self._generations = pleas, registry, generations
        self._decoder, self._recorder, self._ask = decoder, recorder, ask
        self._parking = Parking()
        self._niceness = os.getpriority(os.PRIO_PROCESS, 0)
        self._holds: dict[tuple[int, ...], _Hold] = {}
        self._load: Counter[int] = Counter()
        pleas.listeners |= {
            PleaKind.ASK: self._open,
            PleaKind.UNHELD: self._open,
            PleaKind.PARK: self._park,
            PleaKind.SIGNALLED: lambda plea, _: self._parking.release_process(plea.pid),
        }

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._parking.tend)
        try:
            await self._pleas.run()
        finally:
            self.release_all()

    def release_all(self) -> None:
        """With no answer, so that each operation is judged by the policy now in force."""
        for hold in list(self._holds.values()):
            self._close(hold)
            self._nudge(hold.plea)

    def _open(self, plea: Plea, raw: bytes) -> None:
        generation = self._generations.current
        record = self._decoder.decode_question(raw, generation.era)
        if not record or not record.instance:
            return  # it is about to ask again under the new policy, or its agent has gone
        rules = [generation.rules[number] for number in plea.asks.rules[: plea.asks.count]]
        rules.sort(key=lambda rule: rule.decider == "human")  # a machine's no spares the person
        hold = _Hold(plea, record.event, record.instance, rules)
        if earlier := self._holds.get(hold.waiter):
            if plea.kind == PleaKind.UNHELD:
                return
            self._close(earlier)
        if hold.event.truncated or self._load[plea.root] >= MAX_HOLDS:
            crowded = f"This agent has {MAX_HOLDS} operations waiting for an answer."
            self._record(
                hold, rules[0], Answer(False, TOO_LONG if hold.event.truncated else crowded)
            )
            self._reply(plea, allowed=False)
            return
        self._holds[hold.waiter] = hold
        self._load[plea.root] += 1
        if len(self._holds) == _CROWD:
            self._set_niceness(-20)
        hold.task = asyncio.create_task(self._decide(hold, generation.mark_names(plea.marks)))
        if plea.kind == PleaKind.ASK:
            self._later(hold, _WATCH_AFTER, self._watch, hold, record.birth)

    async def _decide(self, hold: _Hold, marks: list[str]) -> None:
        lifetimes = []
        for rule in hold.rules:
            question = question_about(hold.event, hold.instance, rule, marks)
            try:
                answer = await self._ask(rule.decider or "", question)
            except DeciderError as error:
                answer = Answer(False, str(error))
            except Exception:
                log.exception("the decider %s failed", rule.decider)
                answer = Answer(False, f"The decider {rule.decider} failed; see the daemon's log.")
            lifetimes.append(answer.lifetime)
            if not answer.allowed:
                break
        await self._conclude(hold, rule, answer, min(lifetimes))

    async def _conclude(self, hold: _Hold, rule: RuleInfo, answer: Answer, lifetime: float) -> None:
        plea, hold.answered = hold.plea, True
        # First, since what a traced thread does is trusted less.
        if leaving := self._parking.release(plea.thread):
            await leaving.wait()
        if plea.kind == PleaKind.ASK or not answer.allowed:
            self._record(hold, rule, answer)
        if answer.allowed and (lifetime or plea.kind == PleaKind.UNHELD):
            self._pleas.permit(plea.question, lifetime or RETRY_SECONDS, once=not lifetime)
        self._reply(plea, allowed=answer.allowed)
        self._close(hold)
        if plea.cookie and not answer.allowed:
            self._nudge(plea, connections.hang_up)

    def _give_up(self, hold: _Hold, reason: str) -> None:
        """The question stays open, for a retry."""
        if not hold.answered:
            self._record(hold, hold.rules[0], Answer(False, reason))
            self._reply(hold.plea, allowed=False)
        self._close(hold)

    def _close(self, hold: _Hold) -> None:
        del self._holds[hold.waiter]
        self._load[hold.plea.root] -= 1
        if not self._load[hold.plea.root]:
            del self._load[hold.plea.root]
        if not self._holds:
            self._set_niceness(self._niceness)
        hold.task.cancel()
        hold.cleanup.close()
        if hold.plea.kind == PleaKind.ASK:
            self._parking.release(hold.plea.thread)

    def _park(self, plea: Plea, _: bytes) -> None:
        hold = self._holds.get((plea.thread, 0))
        if not hold or hold.plea.ticket != plea.ticket or hold.answered:
            return
        if self._parking.park(plea.pid, plea.thread) or hold.unparked:
            return
        hold.unparked = True
        self._later(hold, UNPARKED_SECONDS, self._give_up, hold, _UNPARKED)

    def _watch(self, hold: _Hold, birth: int) -> None:
        """An approval must not be spent on a process that has gone."""
        loop = asyncio.get_running_loop()
        try:
            pidfd = hold.cleanup.enter_context(processes.held(hold.plea.pid))
        except ProcessLookupError:
            return self._give_up(hold, _ENDED)
        if not self._registry.is_same(pidfd, birth):
            return self._give_up(hold, _ENDED)
        loop.add_reader(pidfd, self._give_up, hold, _ENDED)
        hold.cleanup.callback(loop.remove_reader, pidfd)
        return None

    def _set_niceness(self, niceness: int) -> None:
        """Threads spin until we park them, so a crowd of them must not leave us without CPU."""
        with suppress(PermissionError):
            if os.getpriority(os.PRIO_PROCESS, 0) != niceness:
                os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
                os.setpriority(os.PRIO_PROCESS, 0, niceness)

    def _later(self, hold: _Hold, delay: float, call: Callable[..., None], *args: object) -> None:
        hold.cleanup.callback(asyncio.get_running_loop().call_later(delay, call, *args).cancel)

    def _reply(self, plea: Plea, *, allowed: bool) -> None:
        if plea.kind == PleaKind.ASK:
            self._pleas.reply(plea.ticket, allowed)
            self._nudge(plea)

    def _nudge(self, plea: Plea, act: Callable[[socket], None] = connections.push) -> None:
        """TCP would send the packet that waits again by itself, but ever more seldom."""
        if plea.cookie:
            try:
                for sock in connections.open_sockets(plea.pid):
                    if connections.cookie(sock) == plea.cookie:
                        act(sock)
            except OSError as error:
                log.error("can't reach the sockets of process %d: %s", plea.pid, error)

    def _record(self, hold: _Hold, rule: RuleInfo, answer: Answer) -> None:
        event = hold.event
        event.time, event.rule, event.decider = time.time_ns(), rule.id, rule.decider
        event.reason, event.more = answer.reason, credit(answer)
        if not answer.allowed:
            event.verdict, event.reason = "deny", reason_for_no(answer, rule)
            event.profile, event.source = rule.profile, rule.source
        self._recorder.flush()  # what led up to it comes first
        self._recorder.append([event])
