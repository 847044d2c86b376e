import json
import math
import os
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

from ebpf_agent.audit.store import Filter, Store
from ebpf_agent.errors import Error
from tests.logs import check, event, ids, stored, tamper, to_json


def test_the_line_has_the_public_fields() -> None:
    line = json.loads(to_json(event(time=1798898587000456789, args=["x"], cwd="/", owner=7)))
    assert line["time"] == "2027-01-02T14:03:07.000456Z"
    assert " ".join(line) == (
        "id time node agent instance lineage pid ppid uid program op target verdict enforced"
        " rule reason policy count owner"
    )
    line = json.loads(to_json(event(op="exec", team="t", truncated=True)))
    assert (line["args"], line["cwd"], line["team"], line["truncated"]) == ([], "", "t", True)
    assert line["time"] == "1970-01-01T00:00:00.000001Z"


def test_any_bytes_survive(store: Store) -> None:
    name = os.fsdecode(b"/caf\xc3\xa9/\xff\n\0")
    store.append([event(op="exec", agent=name, target=name, args=[name], reason=name)])
    store.append([event(target=name.replace("\udcff", "\udcfe"))])
    [line] = store.query(Filter(target=name, agent=name)).lines
    assert b"\\udcff" in line and b"\n" not in line
    assert json.loads(line)["args"] == [name]
    assert ids(store, target="*\udcfe*") == [2]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, [1, 2, 3, 4]),
        ({"id": 3}, [3]),
        ({"id": 3, "owner": 0}, []),
        ({"id": 10**30}, []),
        ({"agent": "lead"}, [1, 2]),
        ({"agent": "lead/helper"}, [2]),
        ({"agent": "aa"}, [1, 2]),
        ({"agent": "bb"}, [2]),
        ({"agent": "lea"}, []),
        ({"since": 20_000, "until": 30_000}, [2, 3]),
        ({"since": -(10**30), "until": 10**30}, [1, 2, 3, 4]),
        ({"ops": ["write", "reload"]}, [2, 4]),
        ({"verdicts": ["deny"]}, [2]),
        ({"target": "/a"}, []),
        ({"target": "/a/[x].pem"}, [1]),
        ({"target": "*[x].pem"}, [1]),
        ({"target": "/a/**"}, [1, 2]),
        ({"target": "/?"}, [3]),
        ({"owner": 1000}, [3]),
        ({"owner": 0}, [1, 2]),
        ({"owner": 1000, "agent": "lead"}, []),
    ],
)
def test_filters(store: Store, conditions: dict[str, Any], expected: list[int]) -> None:
    helper = {"agent": "lead/helper", "lineage": ("lead", "lead/helper"), "ancestors": ("aa",)}
    store.append(
        [
            event(time=10_000, agent="lead", instance="aa", owner=0, target="/a/[x].pem"),
            event(
                time=20_000,
                **helper,
                instance="bb",
                owner=0,
                target="/a/b",
                op="write",
                verdict="deny",
            ),
            event(time=30_000, agent="lead@alice", instance="cc", owner=1000, target="/b"),
            event(time=40_000, op="reload"),
        ]
    )
    for _ in range(2):  # before and after they are indexed
        assert ids(store, **conditions) == ids(store, limit=1, **conditions) == expected
        newest = store.latest(Filter(**conditions), 2)
        assert [json.loads(line)["id"] for line in newest] == expected[::-1][:2]
        store.index_before(math.inf)


def test_the_index_hides_nothing_from_any_filter(store: Store) -> None:
    rng = random.Random(1)
    events = [
        event(
            time=1000 * rng.randrange(10**4),
            agent=f"a{rng.randrange(400)}",
            owner=rng.choice([None, 0, 1, 10]),
            op=rng.choice(["read", "thread", "exec"]),
            verdict=rng.choice(["allow"] * 9 + ["deny"]),
            target="".join(rng.choices("aab//\n\r é\udcff[", k=rng.randint(1, 7))),
        )
        for _ in range(4200)
    ]
    store.append(events[:4150])
    store.append(events[4150:])
    for _ in range(100):
        like = rng.choice(events)
        glob = "".join(rng.choice([each] * 4 + ["*", "?"]) for each in like.target)
        tests = {
            "target": (glob, lambda e, glob: fnmatchcase(e.target, glob.replace("[", "[[]"))),
            "agent": (like.agent, lambda e, agent: e.agent == agent),
            "owner": (like.owner or 0, lambda e, owner: e.owner == owner),
            "ops": ([like.op], lambda e, ops: e.op in ops),
            "verdicts": (["deny"], lambda e, verdicts: e.verdict in verdicts),
            "since": (like.time, lambda e, since: e.time >= since),
        }
        chosen = {name: tests[name] for name in rng.choice([["target"], rng.sample([*tests], 2)])}
        expected = [e.id for e in events if all(test(e, x) for x, test in chosen.values())]
        assert ids(store, **{name: x for name, (x, _) in chosen.items()}) == expected


def test_further_keys_cannot_contradict_the_index(store: Store) -> None:
    store.append([event(more={"op": "exec", "owner": 5, "mark": "m"})])
    [found] = stored(store, ops=["read"])
    assert (found["mark"], "owner" in found) == ("m", False)


def test_pages_are_bounded_and_miss_nothing(store: Store, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("ebpf_agent.audit.query._PAGE_ROWS", 40)
    assert store.query(Filter()) == ([], 0, True)
    store.append([event(op="exec", args=["x" * 65536]) for _ in range(100)] + [event()])
    assert sum(map(len, store.query(Filter()).lines)) < 2 << 20
    assert store.query(Filter(ops=["read"])) == ([], 40, False)
    assert ids(store, ops=["read"]) == [101]
    assert ids(store) == list(range(1, 102))
    assert store.query(Filter(), after=500) == ([], 500, True)


def test_ids_and_positions_outlast_a_restart(path: Path) -> None:
    with closing(Store(path)) as store:
        store.append([event(), event()], ("ring", 64))
        store.append([], ("ring", 128))
    with closing(Store(path)) as store:
        store.append([third := event()])
        assert (third.id, store.position("ring"), store.position("other")) == (3, 128, 0)
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 5


def test_a_failed_append_stores_nothing_and_can_be_repeated(store: Store, path: Path) -> None:
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(
            "CREATE TRIGGER fail BEFORE INSERT ON positions"
            " BEGIN SELECT raise(ABORT, 'disk is full'); END"
        )
        with pytest.raises(Error, match=r"Can't write the audit log .*: disk is full"):
            store.append([event()], ("ring", 64))
        assert (ids(store), store.position("ring")) == ([], 0)
        db.execute("DROP TRIGGER fail")
    store.append([event()], ("ring", 64))
    assert (ids(store), check(path)) == ([1], (1, 0))


def test_unusable_files_are_explained(path: Path) -> None:
    with pytest.raises(Error, match="No such file"):
        Store(path / "below")
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(Error, match=r"format 99.*Upgrade"):
        Store(path)
    path.write_text("not a database" * 100)
    with pytest.raises(Error, match="not a database"):
        Store(path)


def test_other_threads_see_whole_batches(store: Store) -> None:
    with ThreadPoolExecutor(3) as workers:
        readings = []
        for _ in range(50):
            readings.append(workers.submit(ids, store))
            store.append([event() for _ in range(10)])
    for reading in readings:
        found = reading.result()
        assert found == list(range(1, len(found) + 1)) and len(found) % 10 == 0


def test_format_1_is_migrated(path: Path, small_segments: None) -> None:
    line = to_json(event(agent="a/b", instance="22", lineage=("a", "a/b"), target="/\udcff"))
    tamper(
        path,
        f"""
        PRAGMA journal_mode = WAL;
        CREATE TABLE events (
            id INTEGER PRIMARY KEY, time INTEGER NOT NULL, owner INTEGER NOT NULL,
            family TEXT NOT NULL, op TEXT NOT NULL, verdict TEXT NOT NULL, target TEXT NOT NULL,
            line TEXT NOT NULL
        );
        CREATE TABLE positions (ring TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID;
        PRAGMA user_version = 1;
        WITH RECURSIVE n(id) AS (VALUES (1) UNION ALL SELECT id + 1 FROM n WHERE id < 1234)
        INSERT INTO events SELECT id, 1000, id % 2 * 1001 - 1, '\na/b\n22\na\na/b\n11\n',
            'read', 'allow', '', replace('{line.decode()}', '"id":0', '"id":' || id) FROM n;
        INSERT INTO positions VALUES ('ring', 64);
        """,
    )
    with closing(Store(path)) as store:
        assert (store.position("ring"), store.warning) == (64, "")
        assert ids(store, agent="11", owner=1000) == list(range(1, 1235, 2))
        assert stored(store, id=2) == [json.loads(line) | {"id": 2, "ancestors": ["11"]}]
        store.append([event()])
    assert check(path) == (1235, 0)


WRITER = """
import sys
from pathlib import Path
from ebpf_agent.audit import index, retention
from ebpf_agent.audit.store import Store
from tests.logs import event
index.MAX_RECORDS = 50
store = Store(Path(sys.argv[1]))
while True:
    store.append([event(agent="noisy") for _ in range(30)] + [event(verdict="deny")])
    print(store.size, flush=True)
    sum(retention.by_size(store, 1 << 20))
"""


def test_sigkill_at_any_moment_leaves_a_whole_log(path: Path) -> None:
    rng, shown = random.Random(2), set()
    for _ in range(4):
        command = [sys.executable, "-c", WRITER, str(path)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            shown |= {int(writer.stdout.readline()) for _ in range(rng.randint(40, 80))}
            time.sleep(rng.random() / 100)
            writer.kill()
            shown |= set(map(int, writer.stdout))
        report = check(path)
    assert report.removed
    with closing(Store(path)) as store:
        assert shown <= set(ids(store, verdicts=["deny"])) and not store.warning
