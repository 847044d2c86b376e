import json
import os
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest

from ebpf_agent.audit.event import Event, to_json
from ebpf_agent.audit.store import Filter, Store
from ebpf_agent.errors import Error


def event(**fields: Any) -> Event:
    return Event(**{"time": 1, "node": "n1", "op": "read", **fields})


def ids(store: Store, limit: int = 1000, **conditions: Any) -> list[int]:
    found, after, done = [], 0, False
    while not done:
        lines, after, done = store.query(Filter(**conditions), after, limit)
        assert len(lines) <= limit
        found += [json.loads(line)["id"] for line in lines]
    return found


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "odd ?#% name.db"


@pytest.fixture
def store(path: Path) -> Iterator[Store]:
    with closing(Store(path)) as store:
        yield store


def test_the_line_has_the_public_fields() -> None:
    line = json.loads(to_json(event(time=1798898587000456789, args=["x"], cwd="/", owner=7)))
    assert line["time"] == "2027-01-02T14:03:07.000456Z"
    assert " ".join(line) == (
        "id time node agent instance lineage pid ppid uid program op target verdict enforced"
        " rule reason policy count"
    )
    line = json.loads(to_json(event(op="exec", team="t", truncated=True)))
    assert (line["args"], line["cwd"], line["team"], line["truncated"]) == ([], "", "t", True)
    assert line["time"] == "1970-01-01T00:00:00.000000Z"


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
        ({"since": 20, "until": 30}, [2, 3]),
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
            event(time=10, agent="lead", instance="aa", owner=0, target="/a/[x].pem"),
            event(
                time=20, **helper, instance="bb", owner=0, target="/a/b", op="write", verdict="deny"
            ),
            event(time=30, agent="lead@alice", instance="cc", owner=1000, target="/b"),
            event(time=40, op="reload"),
        ]
    )
    assert ids(store, **conditions) == ids(store, limit=1, **conditions) == expected
    newest = store.latest(Filter(**conditions), 2)
    assert [json.loads(line)["id"] for line in newest] == expected[::-1][:2]


def test_pages_are_bounded_and_miss_nothing(store: Store, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("ebpf_agent.audit.store._PAGE_ROWS", 40)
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
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 3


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
    assert ids(store) == [1]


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
