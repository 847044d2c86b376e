"""What the relay learns from the calls that pass: who registered, and what they are told."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ebpf_agent.agents.enrolment import Enroller
from ebpf_agent.agents.registry import Registry
from ebpf_agent.api.backend import Caller
from ebpf_agent.api.peers import has_exited
from ebpf_agent.assembly import methods
from ebpf_agent.assembly.callers import Callers
from ebpf_agent.assembly.identity import proven, recordable
from ebpf_agent.assembly.wards import Wards
from ebpf_agent.errors import Error
from ebpf_agent.proto import assembly_pb2 as pb

_WATCHED: dict[str, methods.Method[Any, Any]] = {
    method.path: method
    for method in (methods.REGISTER, methods.HEARTBEAT, methods.CONTROL, methods.HALTS)
}


class Witness:
    def __init__(
        self, registry: Registry, enroller: Enroller, wards: Wards, note: Callable[..., None]
    ) -> None:
        self.callers, self.wards = Callers(), wards
        self._registry, self._enroller, self._note = registry, enroller, note

    @contextmanager
    def tap(self, path: str, caller: Caller) -> Iterator[Tap]:
        with ExitStack() as stack:
            yield Tap(self, _WATCHED.get(path), caller, stack)

    async def may_be_agent(self, caller: Caller) -> bool:
        with suppress(Error, OSError):
            async with self.callers.process(caller) as process:
                # Checked last, as an agent that exits stops looking like one.
                return self._registry.is_tagged(process.pidfd) or has_exited(process)
        return True

    async def bind(self, caller: Caller, request: pb.RegisterRequest, token: str) -> None:
        """The gateway has accepted the request."""
        try:
            registration = proven(request)
            async with self.callers.process(caller) as process:
                self._enroller.prove(process.pid, process.pidfd, registration)
        except (Error, OSError) as error:
            cause = error if isinstance(error, Error) else "it has exited"
            self._note(
                "register",
                uid=max(caller.uid, 0),
                target=recordable(request.agent_id.agent_id),
                verdict="flag",
                reason=f"The gateway registered this DID, but no process is bound to it: {cause}.",
            )
        else:
            self.wards.admit(request.agent_id, token)


class Tap:
    """On one call. It changes nothing, and never raises on what it can't read."""

    def __init__(
        self,
        witness: Witness,
        method: methods.Method[Any, Any] | None,
        caller: Caller,
        lasting: ExitStack,
    ) -> None:
        self._witness, self._method, self._caller, self._lasting = witness, method, caller, lasting
        self._request: Any = None

    def request(self, data: bytes) -> None:
        if not self._method or self._request is not None:  # the gateway reads only the first
            return
        try:
            self._request = self._method.request.FromString(data)
        except DecodeError:
            self._method = None
        if self._request is not None and self._method is methods.CONTROL:
            self._lasting.enter_context(self._witness.wards.giving_way(self._request))

    async def reply(self, data: bytes, call: grpc.aio.Call) -> None:
        """Returns before the caller may have it."""
        if not self._method or self._request is None:
            return
        with suppress(DecodeError):
            reply = self._method.reply.FromString(data)
            if self._method is not methods.REGISTER:
                self._witness.wards.overhear(self._request.agent_id, reply)
            elif await call.code() is grpc.StatusCode.OK:
                await self._witness.bind(self._caller, self._request, reply.credential_token)
