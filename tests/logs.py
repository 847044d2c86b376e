"""Making and reading audit logs."""

import json
import sqlite3
from contextlib import closing

from ebpf_agent.audit import verify
from ebpf_agent.audit.event import Event, to_lines
from ebpf_agent.audit.store import Filter


def event(**fields):
    return Event(**{"time": 1000, "node": "n1", "op": "read", **fields})


def stored(store, limit=1000, **conditions):
    found, after, done = [], 0, False
    while not done:
        lines, after, done = store.query(Filter(**conditions), after, limit)
        assert len(lines) <= limit
        found += map(json.loads, lines)
    return found


def ids(store, limit=1000, **conditions):
    return [each["id"] for each in stored(store, limit, **conditions)]


def check(path, *checkpoints):
    key = verify.read_key(path.with_name("audit.pub").read_bytes())
    lines = [json.dumps({"op": "checkpoint", **each}).encode() for each in checkpoints]
    return verify.verify(path, key, verify.read_checkpoints(lines) if lines else [])


def tamper(path, script, **functions):
    with closing(sqlite3.connect(path)) as db:
        for name, function in functions.items():
            db.create_function(name, -1, function)
        db.executescript(script)


def to_json(event):
    [line] = to_lines([event])
    return line
