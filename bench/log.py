"""The audit log's speed, natively: from ring data into the chain, and queries on a large log.

Usage: python -m bench.log [--events N] [--directory DIR] [ingest] [queries] [upkeep]
Figures are CPU time, the kernel's included. The large log takes about 500 bytes an event.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

from bench import ring
from ebpf_agent.abi import Action, EventFlag, Op
from ebpf_agent.agents.instance import Instance
from ebpf_agent.api import feed
from ebpf_agent.audit import retention, verify
from ebpf_agent.audit.recorder import Recorder
from ebpf_agent.audit.records import Decoder
from ebpf_agent.audit.signing import PUBLIC_KEY
from ebpf_agent.audit.store import Filter, Store
from ebpf_agent.kernel.generations import Generation
from ebpf_agent.policy.model import RuleInfo

AGENTS = 1000
BURST = 100_000
ROUNDS = 5
SECOND = 10**9
RARE_AGENT = AGENTS + 1
WORDS = "api app cli core data docs lib model net page src test ui util view web"


class Log:
    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self.path = directory / "events.db"
        self.store, self._sensor = Store(self.path), ring.sensor()
        rule = RuleInfo("no-prod", "coding", Action.FLAG, "Not for agents.", "/etc/policy.yaml", 12)
        generations = {1: Generation(1, "9c1e44d0", {}, [rule], {})}
        instances = {number: _instance(number) for number in range(1, RARE_AGENT + 1)}
        decoder = Decoder("node-1", instances, generations)
        self._recorder = Recorder(self._sensor, self.store, decoder, "node-1", lambda _: None)

    def ingest(self, records: list[bytes]) -> float:
        self._sensor.ring.load(records)
        return cpu_time(self._recorder.flush)

    def fill(self, events: int) -> None:
        for first in range(0, events, BURST):
            self.ingest(mixture(first, min(BURST, events - first)))

    def close(self) -> None:
        self.store.close()


def _instance(number: int) -> Instance:
    owner, name = 1000 + number % 10 if number <= AGENTS else 7, f"{number:04x}"
    lineage = (f"agent-{number}",)
    return Instance(
        number, name, "claimed", "coding", None, owner, "u", 0, None, 0, None, lineage, (), (), ()
    )


def flood(first: int, count: int) -> list[bytes]:
    """One agent's flagged opens, of distinct 58-byte paths."""
    path = b"/tmp/bench/workspace/project/src/components/modules-%06d"
    fields = {"instance": 1, "generation": 1, "pid": 4711, "action": Action.FLAG, "rule": 0}
    return [
        ring.record(Op.READ, path % number, time=number * 1000, **fields)
        for number in range(first, first + count)
    ]


def mixture(first: int, count: int) -> list[bytes]:
    """All agents at once, record by record: files, programs and addresses, with 1% denied."""
    rng, words, records = random.Random(first), WORDS.encode().split(), []
    for number in range(first, first + count):
        agent, kind = rng.randint(1, AGENTS), rng.random()
        fields = {"instance": agent, "generation": 1, "pid": 1000 + agent, "time": number * 10**6}
        if rng.random() < 0.01:
            fields |= {"action": Action.DENY, "rule": 0}
        directory = b"/home/dev/project/%b/%b" % (rng.choice(words), rng.choice(words))
        path = b"%b/%b_%d.py" % (directory, rng.choice(words), number)
        if number % 1_000_000 == 999_999:
            fields |= {"instance": RARE_AGENT, "action": Action.KILL, "rule": 0}
            records.append(ring.record(Op.MOUNT, b"/srv/vault/prod.pem", **fields))
        elif kind < 0.1:
            args = b"gcc\0-O2\0-c\0%b\0" % path
            records.append(
                ring.record(Op.EXEC, b"/usr/bin/gcc", args=args, cwd=directory, **fields)
            )
        elif kind < 0.15:
            peer = (443).to_bytes(2) + bytes([4, 192, 0, 2, rng.randrange(256)])
            records.append(ring.record(Op.CONNECT, peer, flags=EventFlag.ADDRESS, **fields))
        else:
            records.append(ring.record(Op.WRITE if kind < 0.4 else Op.READ, path, **fields))
    return records


def cpu_time(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure_ingest(directory: Path) -> None:
    for make in flood, mixture:
        with closing(Log(directory / make.__name__)) as log:
            seconds = median(log.ingest(make(turn * BURST, BURST)) for turn in range(ROUNDS))
            print(f"ingest, {make.__name__:8} {BURST / seconds:10,.0f} events a second")


def measure_queries(store: Store) -> None:
    boot = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    middle, end = (boot + size * 10**6 for size in (store.size // 2, store.size))
    cases = {
        "no filter": Filter(),
        "id": Filter(id=store.size // 2),
        "agent, common": Filter(agent="agent-500"),
        "agent, rare": Filter(agent=f"agent-{RARE_AGENT}"),
        "agent, absent": Filter(agent="nobody"),
        "instance": Filter(agent="01f4"),
        "user, common": Filter(owner=1003),
        "user, rare": Filter(owner=7),
        "since": Filter(since=end - SECOND),
        "until": Filter(until=middle),
        "since and until": Filter(since=middle, until=middle + SECOND),
        "op, common": Filter(ops=["exec"]),
        "op, rare": Filter(ops=["mount"]),
        "verdict, common": Filter(verdicts=["deny"]),
        "verdict, rare": Filter(verdicts=["kill", "flag"]),
        "target, common": Filter(target="/usr/bin/gcc"),
        "target, rare": Filter(target="/srv/vault/prod.pem"),
        "target, absent": Filter(target="/home/dev/project/src/api/none.py"),
        "glob, common": Filter(target="*.py"),
        "glob, rare start": Filter(target="/srv/*"),
        "glob, rare end": Filter(target="*.pem"),
        "glob, rare middle": Filter(target="*vault*"),
        "glob, common parts": Filter(target="/usr/*.py"),
        "agent and verdict": Filter(agent="agent-500", verdicts=["deny"]),
        "agent and target": Filter(agent="agent-500", target="192.0.2.7:443"),
    }
    print(f"{'query':20} {'lines':>6} {'first page':>12} {'newest 20':>12}")
    for name, wanted in cases.items():
        first = median(cpu_time(partial(first_page, store, wanted)) for _ in range(3))
        newest = median(cpu_time(partial(store.latest, wanted, 20)) for _ in range(3))
        lines = len(first_page(store, wanted))
        print(f"{name:20} {lines:6} {first * 1000:9.1f} ms {newest * 1000:9.1f} ms")


def first_page(store: Store, wanted: Filter) -> list[bytes]:
    """The first lines that `events` prints, which are all if there are few."""
    lines, after, done = [], 0, False
    while not (lines or done):
        lines, after, done = store.query(wanted, after, feed.PAGE)
    return lines


def measure_upkeep(directory: Path) -> None:
    for make in flood, mixture:
        with closing(Log(directory / f"upkeep-{make.__name__}")) as log:
            log.ingest(make(0, ROUNDS * BURST))
            size, key = log.store.bytes_used(), log.path.with_name(PUBLIC_KEY).read_bytes()
            checking = cpu_time(partial(verify.verify, log.path, verify.read_key(key)))
            steps: list[int] = []
            removing = cpu_time(partial(steps.extend, retention.by_size(log.store, size // 2)))
            print(
                f"{make.__name__:8} {size / log.store.size:.0f} bytes an event;"
                f" verify {log.store.size / checking:,.0f} a second;"
                f" retention {sum(steps) / removing:,.0f} a second"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["ingest", "queries", "upkeep"])
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--directory", default="/var/tmp", help="on the disk to be measured")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        if "ingest" in options.parts:
            measure_ingest(Path(name))
        if "upkeep" in options.parts:
            measure_upkeep(Path(name))
        if "queries" in options.parts:
            with closing(Log(Path(name, "large"))) as log:
                log.fill(options.events)
                measure_queries(log.store)


if __name__ == "__main__":
    main()
