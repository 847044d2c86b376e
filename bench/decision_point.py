"""Times `policy serve` over loopback: `python -m bench.decision_point`."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import grpc

from ebpf_agent.deciders.agentguard import to_request
from ebpf_agent.deciders.question import Question
from ebpf_agent.decision_point.http_api import BATCH, SINGLE
from ebpf_agent.proto.agentguard_pb2_grpc import AccessEvaluationStub

POLICY = "permit (principal, action, resource);" + "".join(
    f'forbid (principal, action, resource) when {{ context.command like "*x{n}*" }};'
    for n in range(9)
)
REQUEST = to_request(Question(agent="a", instance="i", rule="r", op="exec", target="/p", uid=0), 0)
BODY = {
    "subject": {"type": "Agent", "id": "a"},
    "action": {"name": "ToolCall::exec"},
    "resource": {"type": "Program", "id": "/p"},
    "context": json.loads(REQUEST.context_json),
}


async def report(name: str, call: Callable[[], Awaitable[object]], count: int, width: int) -> None:
    times: list[float] = []

    async def work() -> None:
        for _ in range(count // width):
            start = time.perf_counter()
            await call()
            times.append((time.perf_counter() - start) * 1000)

    await call()
    start = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(width)))
    rate = len(times) / (time.perf_counter() - start)
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    print(f"| {name} | {width} | {rate:,.0f} | {cuts[49]:.2f} ms | {cuts[98]:.2f} ms |")


async def measure(address: str) -> None:
    async with (
        aiohttp.ClientSession(f"http://{address}", raise_for_status=True) as session,
        grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):

        async def post(path: str, body: bytes) -> None:
            headers = {"Content-Type": "application/json"}
            async with session.post(path, data=body, headers=headers) as reply:
                assert b"false" not in await reply.read()

        evaluate = AccessEvaluationStub(channel).Evaluation
        for width in 1, 50:
            await report("gRPC", partial(evaluate, REQUEST), 2000, width)
            await report("HTTP", partial(post, SINGLE, json.dumps(BODY).encode()), 2000, width)
        for size in 100, 1000:
            body = json.dumps({"evaluations": [BODY] * size}).encode()
            await report(f"HTTP, batch of {size:,}", partial(post, BATCH, body), 10_000 // size, 1)


def main() -> None:
    with TemporaryDirectory() as directory:
        policy = Path(directory, "gate.cedar")
        policy.write_text(POLICY)
        command = [sys.executable, "-m", "ebpf_agent", "policy", "serve", "--cedar", str(policy)]
        command += ["--listen", "127.0.0.1:0", *sys.argv[1:]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                asyncio.run(measure(server.stdout.readline().split()[-1]))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
