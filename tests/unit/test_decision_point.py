"""The Cedar policy, and the real client against the real server on loopback."""

import asyncio
import json
import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ebpf_agent.deciders.agentguard import AgentguardClient, to_request
from ebpf_agent.deciders.question import Answer, DeciderError, Question
from ebpf_agent.decision_point.cedar import CedarPolicy
from ebpf_agent.decision_point.grpc_api import SERVICE, from_grpc
from ebpf_agent.decision_point.server import serving
from ebpf_agent.errors import Error, InputError
from ebpf_agent.proto.agentguard_pb2 import EntityRef
from ebpf_agent.proto.agentguard_pb2_grpc import AccessEvaluationStub

TEXT = """\
// A comment; with "punctuation.
permit (principal, action, resource) unless { context.team == "nobody;" };
@reason("No installs.")
forbid (principal in Agent::"lead", action == Action::"ToolCall::exec", resource)
when { context.args.contains("install") || context.command like "pip download *" };
@id("no-keys")
forbid (principal, action == Action::"ToolCall::file_read", resource == File::"/key");
forbid (principal, action == Action::"ToolCall::connect", resource) when { context.listen };
forbid (principal, action, resource) when { context.uid * 9223372036854775807 < 0 };
"""
POLICY = CedarPolicy(TEXT, "gate.cedar")
QUESTION = Question(agent="lead", instance="aa", rule="r", op="exec", target="/bin/pip", uid=0)
ALLOWED = Answer(True)


async def ask(address: str, timeout: float = 30, **changes: Any) -> Answer:
    client = AgentguardClient(address, timeout)
    try:
        return await client.ask(replace(QUESTION, **changes))
    finally:
        await client.close()


async def answer(**changes: Any) -> Answer:
    async with serving(POLICY, "127.0.0.1:0") as address:
        return await ask(address, **changes)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"args": ["pip", "list"]}, None),
        ({"args": ["pip", "install"]}, "No installs."),
        ({"args": ["pip", "download", "x"]}, "No installs."),
        ({"args": ["install"], "agent": "other"}, None),
        ({"args": ["install"], "agent": "c", "lineage": ("lead", "b", "c")}, "No installs."),
        ({"args": ["install", "\udcff" * 65536], "target": '\udcff\n"\0'}, "No installs."),
        ({"op": "read", "target": "/key"}, "Forbidden by the Cedar policy no-keys."),
        ({"op": "write", "target": "/key"}, None),
        ({"op": "connect", "target": "[::1]:80"}, None),
        ({"op": "listen", "target": "[::1]:80"}, "Forbidden by the Cedar policy at line 8."),
        ({"team": "nobody;"}, "No Cedar policy permits this."),
    ],
)
def test_answers(changes: dict[str, Any], reason: str | None) -> None:
    assert asyncio.run(answer(**changes)) == (Answer(False, reason) if reason else ALLOWED)


def test_marks_may_be_left_out() -> None:
    text = 'permit (principal, action, resource) unless { context.marks.contains("x") };'
    policy, request = CedarPolicy(text, "gate.cedar"), to_request(QUESTION, 0)
    context = json.loads(request.context_json)
    context.pop("marks", None)
    for marks, allowed in ({}, True), ({"marks": ["x"]}, False):
        request.context_json = json.dumps(context | marks)
        assert policy.decide(from_grpc(request)).allowed is allowed


def test_an_evaluation_error_is_a_no() -> None:
    result = asyncio.run(answer(uid=2))
    assert not result.allowed and "overflow" in result.reason


@pytest.mark.parametrize(
    "fields",
    [
        {"subject": EntityRef()},
        {"subject": EntityRef(type="not a type", id="x")},
        {"action": EntityRef(type="Action", id="ToolCall::fly")},
        {"resource": EntityRef(type="Host", id="x")},
        {"context_json": ""},
        {"context_json": "[" * 100_000},
        {"entities_json": "[" * 100_000},
        {"entities_json": "{}"},
        {"entities_json": str([0] * 1000)},
        {"entities_json": '["' + "é" * 100_000 + '"]'},
    ],
)
def test_a_malformed_request(fields: dict[str, Any]) -> None:
    good = to_request(QUESTION, 0)
    request = type(good)(**{field.name: value for field, value in good.ListFields()} | fields)

    async def scenario() -> None:
        async with (
            serving(POLICY, "127.0.0.1:0") as address,
            grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await AccessEvaluationStub(channel).Evaluation(request)
            assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"permit (principal, action, resource) when {{ {condition} }};", ":1: .*too deep")
            for condition in ("(" * 1000 + "true" + ")" * 1000, "true" + " || true" * 1500)
        ),
        ("// nothing", "gate.cedar holds no Cedar policy"),
        (TEXT + "forbid (principal, action resource);", "gate.cedar:10: .*unexpected token"),
        (TEXT + "forbid (principal, action, resource)", "gate.cedar:10: .*unexpected end"),
        (TEXT.replace("context.args", "context.argv"), "gate.cedar:3: .*attribute `argv`"),
        (TEXT.replace("::file_read", "::read"), "gate.cedar:6: .*unrecognized action"),
        ("forbid (principal in ?principal, action, resource);", "gate.cedar:1: a template"),
    ],
)
def test_a_bad_policy(text: str, message: str) -> None:
    with pytest.raises(InputError, match=message):
        CedarPolicy(text, "gate.cedar")


def test_an_unreadable_policy(tmp_path: Path) -> None:
    with pytest.raises(InputError, match="No such file"):
        CedarPolicy.load(tmp_path / "p")
    (tmp_path / "p").write_text(TEXT, "utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        CedarPolicy.load(tmp_path / "p")


def test_the_documented_policy_is_valid() -> None:
    page = (Path(__file__).parents[2] / "docs/decision-point.md").read_text()
    [text] = re.findall(r"```cedar\n(.*?)```", page, re.DOTALL)
    CedarPolicy(text, "decision-point.md")


@pytest.mark.parametrize("address", ["9443", ":9443", "127.0.0.1:x", "127.0.0.1:65536"])
def test_a_bad_address(address: str) -> None:
    with pytest.raises(InputError, match="HOST:PORT"):
        asyncio.run(serving(POLICY, address).__aenter__())


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "unix:socket"])
def test_an_address_in_use(listen: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)

    async def scenario() -> None:
        async with serving(POLICY, listen) as address:
            with pytest.raises(Error, match="already in use"):
                await serving(POLICY, address).__aenter__()
            assert await ask(address) == ALLOWED

    asyncio.run(scenario())


def test_a_server_that_comes_up_late() -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"

    async def scenario() -> None:
        with pytest.raises(DeciderError, match=f"{address} can't be reached"):
            await ask(address, timeout=0.05)
        question = asyncio.create_task(ask(address))
        await asyncio.sleep(0.05)
        async with serving(POLICY, address):
            assert await question == ALLOWED

    asyncio.run(scenario())


def test_proxy_variables_are_ignored(monkeypatch: pytest.MonkeyPatch) -> None:
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "example.com")
        assert asyncio.run(answer()) == ALLOWED


def test_the_command_serves_a_windows_file_until_sigterm(tmp_path: Path) -> None:
    policy = tmp_path / "gate.cedar"
    policy.write_text(TEXT, "utf-8-sig", newline="\r\n")
    program = "from ebpf_agent.cli.policy_serve import serve; serve()"
    command = [sys.executable, "-c", program, "--cedar", policy, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert asyncio.run(ask(address, args=["install"])) == Answer(False, "No installs.")
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                for service in "", SERVICE:
                    request = health_pb2.HealthCheckRequest(service=service)
                    reply = health_pb2_grpc.HealthStub(channel).Check(request)
                    assert reply.status == reply.SERVING
        finally:
            server.terminate()
        assert (server.stdout.read(), server.wait()) == ("", 0)
