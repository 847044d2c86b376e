"""Asks a decider that speaks `agentguard.v1.AccessEvaluation`."""

import json
import shlex
import time
from collections.abc import Iterator
from itertools import pairwise

import grpc

from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.proto.agentguard_pb2 import EntityRef, EvaluationRequest
from ebpf_agent.proto.agentguard_pb2_grpc import AccessEvaluationStub

_ACTIONS_AND_RESOURCES = {
    "exec": ("ToolCall::exec", "Program"),
    "read": ("ToolCall::file_read", "File"),
    "write": ("ToolCall::file_write", "File"),
    "connect": ("ToolCall::connect", "Host"),
    "listen": ("ToolCall::connect", "Host"),
}
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # By default gRPC backs off for up to two minutes, and shares that wait among channels.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.use_local_subchannel_pool", 1),
]


class AgentguardClient:
    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = AccessEvaluationStub(self._channel)

    async def ask(self, question: Question) -> Answer:
        request = to_request(question, int(time.time()))
        try:
            # Waiting for the connection lets a question outlast a restart of the server.
            reply = await self._stub.Evaluation(request, timeout=self._timeout, wait_for_ready=True)
        except grpc.aio.AioRpcError as error:
            raise DeciderError(self._cause(error)) from error
        return Answer(reply.decision, reply.reason)

    async def close(self) -> None:
        await self._channel.close()

    def _cause(self, error: grpc.aio.AioRpcError) -> str:
        if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"{self._address} failed with {error.code().name}: {error.details()}"
        if self._channel.get_state() is not grpc.ChannelConnectivity.READY:
            return f"{self._address} can't be reached"
        return f"{self._address} timed out after {self._timeout:g}s"


def to_request(question: Question, now: int) -> EvaluationRequest:
    """The question in agentguard's terms. The context must be flat, its `session` not empty."""
    action, resource = _ACTIONS_AND_RESOURCES[question.op]
    context: dict[str, object] = {
        "target": _unicode(question.target),
        "args": [_unicode(arg) for arg in question.args],
        "command": _unicode(shlex.join(question.args)),
        "cwd": _unicode(question.cwd),
        "program": _unicode(question.program),
        "user": _unicode(question.user),
        "uid": question.uid,
        "identity": question.identity,
        "lineage": [_unicode(agent) for agent in question.lineage],
        "team": _unicode(question.team or ""),
        "instance": question.instance,
        "rule": _unicode(question.rule),
        "listen": question.op == "listen",
        "session": {"ts": now},
    }
    return EvaluationRequest(
        subject=EntityRef(type="Agent", id=_unicode(question.agent)),
        action=EntityRef(type="Action", id=action),
        resource=EntityRef(type=resource, id=_unicode(question.target)),
        context_json=json.dumps(context, ensure_ascii=False),
        entities_json=json.dumps(list(_ancestry(question))),
    )


def _ancestry(question: Question) -> Iterator[dict[str, object]]:
    """Makes each agent a Cedar child of its parent, so that `principal in` binds sub-agents."""
    agents = dict.fromkeys([*question.lineage, question.agent])
    uids = [{"type": "Agent", "id": _unicode(agent)} for agent in agents]
    yield {"uid": uids[0], "attrs": {}, "parents": []}
    for parent, child in pairwise(uids):
        yield {"uid": child, "attrs": {}, "parents": [parent]}


def _unicode(text: str) -> str:
    """Neither protobuf nor Cedar takes a lone surrogate, so one is spelled out as `\\udcXX`."""
    return text.encode(errors="backslashreplace").decode()
