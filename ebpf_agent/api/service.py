"""The gRPC services: ours, and the standard one for health."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict

from grpc_health.v1 import health_pb2, health_pb2_grpc  # type: ignore[import-untyped]
from grpc_health.v1.health_pb2 import HealthCheckResponse  # type: ignore[import-untyped]

from ebpf_agent.api import feed
from ebpf_agent.api.backend import Backend, Caller, Enrolment
from ebpf_agent.api.gate import Context, Gate
from ebpf_agent.api.wire import pack, unpack
from ebpf_agent.audit.store import Filter
from ebpf_agent.errors import ForbiddenError, InputError, NotFoundError
from ebpf_agent.proto import api_pb2 as pb
from ebpf_agent.proto import api_pb2_grpc


class DaemonService(api_pb2_grpc.DaemonServicer):
    def __init__(self, backend: Backend, gate: Gate) -> None:
        self._backend = backend
        self._gate = gate

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        async with self._gate.admit(context):
            return pack(pb.Status, **asdict(self._backend.status()))

    async def ListAgents(
        self, request: pb.ListAgentsRequest, context: Context
    ) -> pb.ListAgentsResponse:
        async with self._gate.admit(context) as caller:
            agents = self._backend.agents(_owner(caller))
            return pb.ListAgentsResponse(agents=[pack(pb.Agent, **vars(one)) for one in agents])

    async def Register(self, request: pb.RegisterRequest, context: Context) -> pb.Agent:
        async with self._gate.admit(context) as caller:
            fields = {name: value for name, value in unpack(request).items() if value is not None}
            if (pid := fields.pop("pid")) <= 0:
                raise InputError(f"{pid} is not a process ID")
            agent = self._backend.register(caller, pid, Enrolment(**fields))
            return pack(pb.Agent, **asdict(agent))

    async def Kill(self, request: pb.KillRequest, context: Context) -> pb.KillResponse:
        async with self._gate.admit(context) as caller:
            # A client that hangs up must not stop this halfway, nor a reload.
            killed = await asyncio.shield(self._backend.kill(request.name, caller))
            return pack(pb.KillResponse, **asdict(killed))

    async def Freeze(self, request: pb.ControlRequest, context: Context) -> pb.Affected:
        async with self._gate.admit(context) as caller:
            affected = await asyncio.shield(self._backend.controls.freeze(request.name, caller.uid))
            return pack(pb.Affected, **asdict(affected))

    async def Thaw(self, request: pb.ControlRequest, context: Context) -> pb.Affected:
        async with self._gate.admit(context) as caller:
            affected = self._backend.controls.thaw(request.name, caller.uid)
            return pack(pb.Affected, **asdict(affected))

    async def Quarantine(self, request: pb.ControlRequest, context: Context) -> pb.Affected:
        async with self._gate.admit(context) as caller:
            _require_root(caller, "quarantine an agent")
            affected = self._backend.controls.quarantine(request.name)
            return pack(pb.Affected, **asdict(affected))

    async def Release(self, request: pb.ControlRequest, context: Context) -> pb.Affected:
        async with self._gate.admit(context) as caller:
            _require_root(caller, "release an agent")
            affected = self._backend.controls.release(request.name)
            return pack(pb.Affected, **asdict(affected))

    async def ReloadPolicy(self, request: pb.ReloadPolicyRequest, context: Context) -> pb.Status:
        async with self._gate.admit(context) as caller:
            _require_root(caller, "reload the policy")
            return pack(pb.Status, **asdict(await asyncio.shield(self._backend.reload())))

    async def ListEvents(
        self, request: pb.ListEventsRequest, context: Context
    ) -> AsyncIterator[pb.EventBatch]:
        async with self._gate.admit(context) as caller:
            fields = unpack(request)
            after, follow = fields.pop("after"), fields.pop("follow")
            wanted = Filter(owner=_owner(caller), **fields)
            async for lines in feed.batches(self._backend, wanted, after, follow):
                self._gate.check(context)  # The caller may have been registered meanwhile.
                yield pb.EventBatch(lines=lines)


class HealthService(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Serving means enforcing."""

    _NAMES = ("", pb.DESCRIPTOR.services_by_name["Daemon"].full_name)

    def __init__(self, backend: Backend, gate: Gate) -> None:
        self._backend = backend
        self._gate = gate

    async def Check(
        self, request: health_pb2.HealthCheckRequest, context: Context
    ) -> HealthCheckResponse:
        async with self._gate.admit(context):
            if request.service not in self._NAMES:
                raise NotFoundError(f"there is no service {request.service!r}")
            return self._health(request.service)

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        async with self._gate.admit(context):
            told = None
            while True:
                if (health := self._health(request.service)) != told:
                    yield (told := health)
                await asyncio.sleep(1)
                self._gate.check(context)

    def _health(self, service: str) -> HealthCheckResponse:
        if service not in self._NAMES:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        enforcing = self._backend.status().enforcing
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if enforcing else HealthCheckResponse.NOT_SERVING
        )


def _require_root(caller: Caller, deed: str) -> None:
    if caller.uid != 0:
        raise ForbiddenError(f"only root may {deed}; use sudo")


def _owner(caller: Caller) -> int | None:
    """Whose agents the caller may see; None is everybody's."""
    return None if caller.uid == 0 else caller.uid
