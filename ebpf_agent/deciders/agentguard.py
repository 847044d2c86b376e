"""Asks a decider that speaks `agentguard.v1.AccessEvaluation`."""

import time
from functools import cached_property
from typing import Self

import grpc
import msgspec
from google.protobuf.message import DecodeError

from ebpf_agent.deciders import files, terms
from ebpf_agent.deciders.channels import Dialler
from ebpf_agent.deciders.client import Client, TransientError
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.policy.decider_schema import Decider, Tls
from ebpf_agent.proto.agentguard_pb2 import EntityRef, EvaluationRequest, EvaluationResponse

_METHOD = "/agentguard.v1.AccessEvaluation/Evaluation"
_TRANSIENT = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED
_NO_ENTITIES = terms.Entities()


class AgentguardClient(Client):
    def __init__(
        self,
        address: str,
        timeout: float,
        tls: Tls | None = None,
        token_file: str | None = None,
        entities: terms.Entities = _NO_ENTITIES,
        shape: str = "flat",
    ) -> None:
        self._address = address.removeprefix("http://").removeprefix("https://")
        self._timeout, self._entities, self._shape = timeout, entities, shape
        self._token = files.Token(token_file)
        self._dialler = Dialler(self._address, tls)

    @classmethod
    def configured(cls, config: Decider) -> Self:
        entities = terms.Entities.load(config.entities)
        return cls(
            config.address, config.timeout, config.tls, config.token_file, entities, config.context
        )

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return self._dialler.channel()

    async def ask(self, question: Question) -> Answer:
        request = to_request(question, int(time.time()), self._entities, self._shape)
        try:
            reply = EvaluationResponse.FromString(await self._send(request.SerializeToString()))
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        except DecodeError:
            raise DeciderError(f"{self._address} sent no EvaluationResponse") from None
        self.trouble = ""
        return Answer(reply.decision, self._token.hide(reply.reason))

    async def close(self) -> None:
        await self._channel.close()

    async def _send(self, request: bytes) -> bytes:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_METHOD)
        metadata = tuple(self._token.headers().items())
        try:
            self.trouble = self.trouble if self._is_down() else ""
            return await call(request, timeout=self._timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if not self._is_down():
                raise
            self.trouble = f"{self._address} can't be reached: {error.details()}"
        # A call that waits for the connection outlasts a restart, but never says what went wrong.
        return await call(request, timeout=self._timeout, metadata=metadata, wait_for_ready=True)

    def _is_down(self) -> bool:
        return self._channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE

    def _failure(self, error: grpc.aio.AioRpcError) -> DeciderError:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeciderError(self.trouble or f"it timed out after {self._timeout:g}s")
        cause = f"{self._address} failed with {error.code().name}: {error.details()}"
        kind = TransientError if error.code() in _TRANSIENT else DeciderError
        return kind(self._token.hide(cause))


def to_request(
    question: Question, now: int, entities: terms.Entities = _NO_ENTITIES, shape: str = "flat"
) -> EvaluationRequest:
    return EvaluationRequest(
        **{role: EntityRef(**party) for role, party in terms.parties(question).items()},
        context_json=msgspec.json.encode(terms.context(question, now, shape)).decode(),
        entities_json=msgspec.json.encode(entities.around(question)).decode(),
    )
