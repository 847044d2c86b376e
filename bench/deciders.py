"""What a question costs with each kind of decider: `python -m bench.deciders`."""

import asyncio
import statistics
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from bench.decision_point import POLICY
from ebpf_agent.deciders.client import Client
from ebpf_agent.deciders.pool import Deciders, Surroundings
from ebpf_agent.deciders.question import Answer, Question
from ebpf_agent.policy.decider_schema import Decider

QUESTIONS = 2000
CHILD = """
import json, sys
for line in sys.stdin:
    print(json.dumps({"id": json.loads(line)["id"], "verdict": "ALLOW"}), flush=True)
"""
_serial = count()


class Instant(Client):
    async def ask(self, question: Question) -> Answer:
        return Answer(True)


async def nobody(*_: object) -> Answer:
    raise AssertionError


async def timed(deciders: Deciders, serial: int | None = None) -> float:
    question = Question(
        agent="lead",
        instance="7f3a",
        lineage=("lead",),
        rule="installs",
        op="exec",
        target=f"/usr/bin/pip{next(_serial) if serial is None else serial}",
        args=("pip", "install", "requests"),
        cwd="/home/alice/project",
        program="/usr/bin/bash",
        uid=1000,
    )
    start = time.perf_counter()
    assert (await deciders.ask("gate", question)).allowed
    return (time.perf_counter() - start) * 1000


async def measure(title: str, serial: int | None = None, **config: object) -> None:
    configs = {"gate": Decider.model_validate({"timeout": 30, **config})}
    deciders = Deciders(configs, Surroundings(nobody, nobody, lambda *_: None))
    await deciders.prepare()
    first = await timed(deciders, serial)
    times = [await timed(deciders, serial) for _ in range(QUESTIONS)]
    bursts = []
    for _ in range(10):
        start = time.perf_counter()
        await asyncio.gather(*(timed(deciders, serial) for _ in range(200)))
        bursts.append((time.perf_counter() - start) * 1000)
    await deciders.close()
    figures = statistics.median(times), statistics.quantiles(times, n=100)[98], first
    cells = [f"{each:.2g} ms" if each < 10 else f"{each:.0f} ms" for each in figures]
    print(f"| {title} | {' | '.join(cells)} | {statistics.median(bursts):.0f} ms |")


async def main(policy: Path, address: str) -> None:
    print("| Decider | Median | 99th percentile | First | 200 at once |\n|---|---|---|---|---|")
    await measure("A cached answer", 0, kind="cedar", policy=str(policy), cache=3600)
    with patch("ebpf_agent.deciders.pool.make_client", lambda _: Instant()):
        await measure("One that takes no time", kind="cedar", policy=str(policy))
    await measure("`cedar`", kind="cedar", policy=str(policy))
    await measure("`command`", kind="command", command=[sys.executable, "-Ic", CHILD])
    for kind in "agentguard", "agentguard-http", "authzen":
        await measure(f"`{kind}`", kind=kind, address=address)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        file = Path(directory, "gate.cedar")
        file.write_text(POLICY)
        serve = ["policy", "serve", "--cedar", str(file), "--listen", "127.0.0.1:0"]
        command = [sys.executable, "-m", "ebpf_agent", *serve]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                asyncio.run(main(file, server.stdout.readline().split()[-1]))
            finally:
                server.terminate()
