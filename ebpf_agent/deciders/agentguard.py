"""Asks a decider that speaks `agentguard.v1.AccessEvaluation`."""

import ssl
import time
from functools import cached_property
from typing import Self

import grpc
import msgspec
from google.protobuf.message import DecodeError

from ebpf_agent.deciders import files, terms
from ebpf_agent.deciders.client import Client, TransientError
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.policy.decider_schema import Decider, Tls
from ebpf_agent.proto.agentguard_pb2 import EntityRef, EvaluationRequest, EvaluationResponse

_METHOD = "/agentguard.v1.AccessEvaluation/Evaluation"
_TRANSIENT = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    # By default gRPC backs off for up to two minutes, and shares that wait among channels.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.use_local_subchannel_pool", 1),
)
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
        self._credentials = _credentials(tls) if tls else None
        self._server_name = tls and tls.server_name

    @classmethod
    def configured(cls, config: Decider) -> Self:
        entities = terms.Entities.load(config.entities)
        return cls(
            config.address, config.timeout, config.tls, config.token_file, entities, config.context
        )

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        options: list[tuple[str, object]] = [*_CHANNEL_OPTIONS]
        if not self._credentials:
            return grpc.aio.insecure_channel(self._address, options)
        if self._server_name:
            options.append(("grpc.ssl_target_name_override", self._server_name))
        return grpc.aio.secure_channel(self._address, self._credentials, options)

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


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    files.tls_context(tls)  # gRPC would accept bad files, and then fail each handshake
    names = tls.ca_file or ssl.get_default_verify_paths().cafile, tls.key_file, tls.cert_file
    return grpc.ssl_channel_credentials(*(files.read(name) if name else None for name in names))


def to_request(
    question: Question, now: int, entities: terms.Entities = _NO_ENTITIES, shape: str = "flat"
) -> EvaluationRequest:
    return EvaluationRequest(
        **{role: EntityRef(**party) for role, party in terms.parties(question).items()},
        context_json=msgspec.json.encode(terms.context(question, now, shape)).decode(),
        entities_json=msgspec.json.encode(entities.around(question)).decode(),
    )
