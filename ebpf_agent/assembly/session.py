"""One registration of this node, from its token's issue until the gateway forgets it."""

import asyncio
import secrets
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message

from ebpf_agent.assembly import methods
from ebpf_agent.assembly.methods import FAULTS, Method
from ebpf_agent.assembly.route import Route
from ebpf_agent.deciders.question import DeciderError
from ebpf_agent.errors import Error
from ebpf_agent.proto import assembly_pb2 as pb

PATIENCE = 10  # seconds, for a call that no operation waits for
SWEEP_INTERVAL = 2.0  # seconds between looks for approvals that have expired
_MAX_RESOLVED = 4096

_Outcome = pb.InvalidationEvent.ApprovalResolved


class SessionEndedError(DeciderError):
    def __init__(self) -> None:
        super().__init__("the gateway no longer knows this node's token")


class Session:
    def __init__(
        self, route: Route, channel: grpc.aio.Channel, id: pb.AgentId, grant: pb.RegisterResponse
    ) -> None:
        self.id, self.token = id, grant.credential_token
        self.suspended = False
        self.ended = asyncio.Event()
        self.subscribed = asyncio.Event()  # or it has failed to
        self._route, self._channel = route, channel
        self._interval = min(max(grant.heartbeat_interval_sec or 30, 1), 300)
        self._subscription = pb.SubscribeRequest(
            assembly_id=secrets.token_hex(16), initial=pb.SubscribeRequest.Initial()
        )
        # An approval can be resolved before the PENDING that names it has arrived.
        self._resolved: OrderedDict[str, bool] = OrderedDict()
        self._waiting: dict[asyncio.Future[bool], str] = {}

    @property
    def credential(self) -> pb.Credential:
        return pb.Credential(agent_id=self.id, credential_token=self.token)

    async def call[Request: Message, Reply: Message](
        self, method: Method[Request, Reply], request: Request, **options: Any
    ) -> Reply:
        options = {"timeout": PATIENCE, "metadata": self._route.metadata(self.token)} | options
        try:
            return await method.call(self._channel, request, **options)
        except FAULTS as fault:
            self._notice(fault)
            raise

    async def approved(self, approval: str) -> bool:
        """Waits for a person at the gateway."""
        if approval in self._resolved:
            return self._resolved[approval]
        if self.ended.is_set():
            raise SessionEndedError
        outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting[outcome] = approval
        try:
            return await outcome
        finally:
            del self._waiting[outcome]

    async def knows(self, approval: str) -> bool:
        with suppress(*FAULTS, Error):
            return approval in await self._pending() or approval in self._resolved
        return False

    async def run(self) -> None:
        """Until it has ended."""
        try:
            async with asyncio.TaskGroup() as group:
                chores = self._beat(), self._listen(), self._sweep()
                tasks = [group.create_task(chore) for chore in chores]
                await self.ended.wait()
                for task in tasks:
                    task.cancel()
        finally:
            self.ended.set()
            self.subscribed.set()
            for outcome in self._waiting:
                if not outcome.done():
                    outcome.set_exception(SessionEndedError())

    def _notice(self, fault: Exception) -> None:
        if methods.code_of(fault) is grpc.StatusCode.UNAUTHENTICATED:
            self.ended.set()

    async def _beat(self) -> None:
        while True:
            with suppress(*FAULTS, Error):
                self.suspended = (
                    await self.call(methods.HEARTBEAT, self.credential)
                ).should_suspend
            await asyncio.sleep(self._interval)

    async def _listen(self) -> None:
        """The gateway replays what was missed. This is also how its restart is noticed at once."""
        while True:
            try:
                await methods.SUBSCRIBE.follow(
                    self._channel,
                    self._subscription,
                    self._take,
                    self.subscribed.set,
                    metadata=self._route.metadata(self.token),
                    wait_for_ready=True,
                )
            except (*FAULTS, Error) as fault:
                self._notice(fault)
            self.subscribed.set()
            await asyncio.sleep(0.5)

    def _take(self, event: pb.InvalidationEvent) -> None:
        self._subscription.initial.last_seq_seen = event.seq
        approval, decision = event.approval_resolved.request_id, event.approval_resolved.decision
        if decision not in (_Outcome.APPROVED, _Outcome.DENIED):
            return
        approved = self._resolved[approval] = decision == _Outcome.APPROVED
        if len(self._resolved) > _MAX_RESOLVED:
            self._resolved.popitem(last=False)
        for outcome, awaited in self._waiting.items():
            if awaited == approval and not outcome.done():
                outcome.set_result(approved)

    async def _sweep(self) -> None:
        """The gateway does not announce that an approval has expired; it only stops listing it."""
        unlisted: set[str] = set()
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            # Left for a round, in case their resolutions were on the way.
            for outcome, approval in self._waiting.items():
                if approval in unlisted and not outcome.done():
                    outcome.set_exception(DeciderError(f"its approval {approval} expired"))
            awaited, unlisted = set(self._waiting.values()), set()
            if awaited:
                with suppress(*FAULTS, Error):
                    unlisted = awaited - await self._pending()

    async def _pending(self) -> set[str]:
        listed = await self.call(methods.LIST_PENDING, pb.Empty())
        return {each.request_id for each in listed.requests}
