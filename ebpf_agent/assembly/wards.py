"""Learns what the gateway wants of each agent that has registered here.

The SDK neither sends heartbeats nor opens a stream, so the daemon listens in its place.
"""

import asyncio
import hmac
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from ebpf_agent.agents.instance import Instance
from ebpf_agent.agents.registry import Registry
from ebpf_agent.assembly import methods
from ebpf_agent.assembly.identity import topology_id
from ebpf_agent.assembly.methods import FAULTS, Method
from ebpf_agent.assembly.node import Node, is_token
from ebpf_agent.assembly.orders import Orders
from ebpf_agent.assembly.route import Route
from ebpf_agent.assembly.session import PATIENCE
from ebpf_agent.errors import Error
from ebpf_agent.proto import assembly_pb2 as pb

POLL_INTERVAL = 2.0  # seconds

_Signal = pb.OpControlMessage


class _Key(NamedTuple):
    org_id: str
    team_id: str
    agent_id: str

    @classmethod
    def of(cls, id: pb.AgentId) -> _Key:
        return cls(id.org_id, id.team_id, id.agent_id)


class Wards:
    def __init__(
        self,
        registry: Registry,
        orders: Orders,
        node: Node,
        route: Route,
        note: Callable[..., None],
    ) -> None:
        self._registry = registry
        self._new_ward = partial(_Ward, orders=orders, node=node, route=route, note=note)
        self._wards: dict[_Key, tuple[_Ward, asyncio.Task[None]]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            while True:
                self._follow_registry()
                await asyncio.sleep(POLL_INTERVAL)

    def admit(self, id: pb.AgentId, token: str) -> None:
        if replaced := self._wards.pop(_Key.of(id), None):
            replaced[1].cancel()
        self._follow_registry()
        if ward := self._ward(id):
            ward.token = token if is_token(token) else ""

    def overhear(self, id: pb.AgentId, message: Message) -> None:
        if ward := self._ward(id):
            ward.obey(message)

    def giving_way(self, credential: pb.Credential) -> AbstractContextManager[None]:
        """Surrounds an agent's own control stream, as the gateway serves only its newest."""
        ward, token = self._ward(credential.agent_id), credential.credential_token
        if ward and hmac.compare_digest(ward.token.encode(), token.encode()):
            return ward.giving_way()
        return nullcontext()

    def _ward(self, id: pb.AgentId) -> _Ward | None:
        return self._wards[key][0] if (key := _Key.of(id)) in self._wards else None

    def _follow_registry(self) -> None:
        live: dict[_Key, list[Instance]] = {}
        for instance in self._registry.instances.values():
            for each in instance.registrations:
                live.setdefault(_Key(each.org, each.team, each.did), []).append(instance)
        for key in self._wards.keys() - live.keys():
            self._wards.pop(key)[1].cancel()
        for key, instances in live.items():
            if key not in self._wards:
                ward = self._new_ward(key)
                self._wards[key] = ward, self._tasks.create_task(ward.run())
            self._wards[key][0].instances = instances


class _Ward:
    """One registration. Its token stays in memory, and serves only to hear what it is told."""

    def __init__(
        self, key: _Key, orders: Orders, node: Node, route: Route, note: Callable[..., None]
    ) -> None:
        self.instances: list[Instance] = []
        self.token = ""
        self._id = pb.AgentId(**key._asdict())
        self._orders, self._node, self._route, self._note = orders, node, route, note
        self._unwatched = False
        self._news = 0  # changes with each word on its status
        self._own_streams = 0
        self._control: asyncio.Task[None] | None = None
        self._tasks: asyncio.TaskGroup | None = None

    async def run(self) -> None:
        if self.token:
            async with self._route.channel() as self._channel, asyncio.TaskGroup() as tasks:
                self._tasks = tasks
                request = pb.OpControlSubscribeRequest(agent_id=self._id)
                halts = tasks.create_task(self._listen(methods.HALTS, request))
                self._open_control()
                try:
                    while self.token:
                        await self._poll(self._ask_as_agent)
                finally:
                    self._tasks = None
                for task in filter(None, [halts, self._control]):
                    task.cancel()
        while True:
            await self._poll(self._ask_as_node)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        if self._control:
            self._control.cancel()
        self._own_streams += 1
        try:
            yield
        finally:
            self._own_streams -= 1
            self._open_control()

    def obey(self, message: Message) -> None:
        match message:
            case pb.HeartbeatResponse():
                self._set_status(message.should_suspend)
            case pb.ControlCommand() if command := message.WhichOneof("command"):
                reason = getattr(message, command).reason
                reason = self._node.without_tokens(reason, self.token)
                if command == "kill":
                    self._kill(reason)
                else:
                    self._set_status(command == "suspend", reason)
            # Any other ID is of a single tool call, which is the SDK's business.
            case pb.OpControlMessage() if message.op_id in ("*", f"agent:{self._id.agent_id}"):
                if message.signal == _Signal.TERMINATE:
                    self._kill("an operator's halt")
                elif message.signal in (_Signal.PAUSE, _Signal.RESUME):
                    self._hold("halt", message.signal == _Signal.PAUSE, "an operator's halt")

    def _kill(self, reason: str) -> None:
        for instance in self.instances:
            self._orders.kill(instance, self._id.agent_id, reason)

    def _set_status(self, suspended: bool, reason: str = "") -> None:
        self._news += 1
        self._hold("status", suspended, reason)

    def _hold(self, kind: str, held: bool, reason: str) -> None:
        order = self._orders.suspend if held else self._orders.resume
        source = f"{kind} {topology_id(self._id)}"  # a DID can be in several teams
        for instance in self.instances:
            order(instance, self._id.agent_id, source, reason)

    def _open_control(self) -> None:
        if self._tasks and not self._own_streams:
            self._control = self._tasks.create_task(self._listen(methods.CONTROL, self._credential))

    @property
    def _credential(self) -> pb.Credential:
        return pb.Credential(agent_id=self._id, credential_token=self.token)

    def _options(self) -> dict[str, Any]:
        return {"metadata": self._route.metadata(self.token)}

    async def _listen(self, method: Method[Any, Any], request: Message) -> None:
        while True:
            with suppress(*FAULTS, Error):
                # If the gateway ends it, somebody else has opened it, and must not be cut off.
                if await method.follow(self._channel, request, self.obey, **self._options()):
                    return
            await asyncio.sleep(POLL_INTERVAL)

    async def _poll(self, ask: Callable[[pb.GetLineageRequest], Any]) -> None:
        """Most suspensions are announced on no stream."""
        news = self._news
        with suppress(*FAULTS, Error):
            lineage = await ask(pb.GetLineageRequest(agent_id=topology_id(self._id)))
            status = lineage.ancestors[0].status if lineage.ancestors else None
            if status in ("active", "suspended") and news == self._news:
                self._set_status(status == "suspended")
        await asyncio.sleep(POLL_INTERVAL)

    async def _ask_as_agent(self, request: pb.GetLineageRequest) -> pb.GetLineageResponse:
        options = {"timeout": PATIENCE, **self._options()}
        try:
            return await methods.LINEAGE.call(self._channel, request, **options)
        except FAULTS as fault:
            if methods.code_of(fault) is grpc.StatusCode.UNAUTHENTICATED:
                self.token = ""
            raise

    async def _ask_as_node(self, request: pb.GetLineageRequest) -> pb.GetLineageResponse:
        try:
            return await (await self._node.session()).call(methods.LINEAGE, request)
        except FAULTS as fault:
            if methods.code_of(fault) is grpc.StatusCode.PERMISSION_DENIED and not self._unwatched:
                self._unwatched = True
                reason = (
                    "A suspension would go unseen: a restart lost this agent's token, and the "
                    "gateway shows this node only its own team."
                )
                for each in self.instances:
                    self._note(
                        "unwatched", each, target=self._id.agent_id, verdict="flag", reason=reason
                    )
            raise
