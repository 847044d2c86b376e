"""What every gRPC call passes through: who is calling, and how a failure is told to them."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import grpc

from ebpf_agent.api import codes, peers
from ebpf_agent.api.backend import Backend, Caller
from ebpf_agent.api.relay import Relay
from ebpf_agent.api.wire import valid_unicode
from ebpf_agent.errors import Error, ForbiddenError

type Context = grpc.aio.ServicerContext[Any, Any]

_MAX_DETAILS = 2400  # bytes; clients accept 8 KiB of trailers, and escaping can triple the size

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, backend: Backend, relay: Relay) -> None:
        self._backend = backend
        self._relay = relay

    @asynccontextmanager
    async def admit(self, context: Context) -> AsyncIterator[Caller]:
        """Surrounds the whole of a call."""
        try:
            caller = self.check(context)
            # The call may outlive its connection, and so the connection's pidfd.
            caller = replace(caller, pidfd=os.dup(caller.pidfd))
            try:
                yield caller
            finally:
                os.close(caller.pidfd)
        except Error as error:
            await context.abort(grpc.StatusCode[codes.code_of(error)], _details(error))
        except Exception:
            log.exception("a call to the API failed")
            await context.abort(grpc.StatusCode.INTERNAL, codes.INTERNAL)

    def check(self, context: Context) -> Caller:
        """The caller, if they may use the API at this moment."""
        caller = self._relay.caller(context.peer())
        if caller is None:
            raise ForbiddenError("the caller is unknown; connect through api.sock")
        if self._backend.is_agent(caller):
            raise ForbiddenError(codes.INSIDE_AGENT)
        # Checked last: an agent that exits stops looking like one, and its child has the socket.
        if peers.has_exited(caller):
            raise ForbiddenError("the process that connected has exited; connect again")
        return caller


def _details(error: Error) -> str:
    text = valid_unicode(str(error))
    kept = text.encode()[:_MAX_DETAILS].decode(errors="ignore")
    return kept if kept == text else f"{kept}..."
