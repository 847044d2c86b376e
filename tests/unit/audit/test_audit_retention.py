import math
import random
from collections import Counter
from contextlib import closing

import pytest

from ebpf_agent.audit import retention
from ebpf_agent.audit.shares import Quotas
from ebpf_agent.audit.store import Store
from ebpf_agent.audit.tree import pack_nodes
from ebpf_agent.audit.verify import TamperedError
from ebpf_agent.errors import Error
from tests.logs import check, event, ids, stored, tamper

pytestmark = pytest.mark.usefixtures("small_segments")

LIMIT = 1 << 20
SECOND = 10**9


def act(id, verdict="deny", owner=0, **fields):
    lineage = (id.partition("/")[0], id)[: 1 + ("/" in id)]
    return event(agent=id, lineage=lineage, verdict=verdict, owner=owner, **fields)


def timed(store, count=200):
    store.append([act("a", time=number * SECOND) for number in range(1, count + 1)])
    store.index_before(math.inf)


@pytest.mark.parametrize(
    "noise",
    [
        lambda number: act("noisy", "allow"),
        lambda number: act("noisy"),
        lambda number: act("quiet/noisy"),
        lambda number: act(f"noisy/{number}"),
        lambda number: act(f"{number}@mallory", owner=1000),
        lambda number: act("noisy", op="exec", args=["x" * 500]),
    ],
)
def test_noise_pushes_out_only_its_makers_records(store, path, noise):
    checkpoints, quiet = [], []
    for turn in range(20):
        quiet += [act("quiet"), act("quiet", "allow"), act("other", "flag")]
        store.append([*quiet[-3:], *(noise(turn * 300 + number) for number in range(300))])
        sum(retention.by_size(store, LIMIT))
        checkpoints.append(store.checkpoint())
    kept = ids(store)
    assert {each.id for each in quiet} < set(kept) and store.size in kept
    assert store.bytes_used() < LIMIT * 1.2
    assert check(path, *checkpoints) == (len(kept), store.size - len(kept))
    assert ids(store, agent="other") == [each.id for each in quiet[2::3]]


def test_an_agents_routine_spares_its_own_start_and_violations(store):
    store.append([act("a", "allow", op="start"), act("a")])
    store.append([act("a", "allow") for _ in range(6000)])
    store.index_before(math.inf)
    assert sum(retention.by_size(store, LIMIT)) > 3000
    assert ids(store)[:2] == [1, 2]


def test_among_many_small_agents_the_oldest_go():
    usage = {(False, 0, f"job{number}", f"job{number}"): 10 for number in range(1000)}
    quotas = Quotas(usage, 9000)
    assert [quotas.take(*each) for each in usage.items()] == [True] * 100 + [False] * 900


def test_old_records_go_and_the_chain_goes_on(path):
    with closing(Store(path)) as store:
        timed(store)
        checkpoint = store.checkpoint()
        assert sum(retention.by_age(store, 120 * SECOND)) == 100
        assert (ids(store)[0], check(path, checkpoint)) == (101, (100, 100))
        sum(retention.by_age(store, 999 * SECOND))
    with closing(Store(path)) as store:
        store.append([event()])
        assert (ids(store), store.warning, check(path, checkpoint)) == ([201], "", (1, 200))


def test_what_stands_for_removed_records_stays_small(store, path):
    rng, made = random.Random(1), Counter()
    for turn in range(40):
        agents = rng.choices("abc", [1, 10, 100], k=rng.randrange(400))
        made.update(agents)
        store.append([act(agent, time=turn * SECOND) for agent in agents])
        sum(retention.by_size(store, LIMIT))
    assert len(stored(store, agent="a")) == made["a"] and check(path).removed
    store.index_before(math.inf)
    sum(retention.by_age(store, 99 * SECOND))
    assert check(path) == (0, made.total())
    with store.transaction() as db:
        [(size,)] = db.execute("SELECT length(nodes) FROM removed")
    assert size < 1000


def test_a_lower_limit_shrinks_the_file(path):
    with closing(Store(path)) as store:
        store.append([act("a", target="x" * 1000) for _ in range(5000)])
        store.index_before(math.inf)
        sum(retention.by_size(store, LIMIT))
    assert path.stat().st_size < LIMIT * 1.2


@pytest.mark.parametrize(
    ("script", "first"),
    [
        ("DELETE FROM events WHERE id <= 100; DELETE FROM segments WHERE last = 100", 51),
        ("DELETE FROM events WHERE id <= 100; UPDATE removed SET last = 100", 1),
        ("DELETE FROM removed", 1),
        (
            "INSERT INTO removed SELECT 51, 51, node(hash), (SELECT signature FROM removed)"
            " FROM events WHERE id = 51; DELETE FROM events WHERE id = 51",
            51,
        ),
        ("UPDATE segments SET latest = 0 WHERE last = 100", 51),
    ],
)
def test_an_intruder_can_neither_pose_as_retention_nor_steer_it(store, path, script, first):
    timed(store)
    sum(retention.by_age(store, 60 * SECOND))
    tamper(path, script, node=lambda digest: pack_nodes([(50, 1, digest)]))
    assert sum(retention.by_age(store, 60 * SECOND)) == 0
    with pytest.raises(TamperedError) as raised:
        check(path)
    assert raised.value.first == first


def test_a_step_that_fails_removes_nothing(store, path):
    timed(store)
    tamper(path, "CREATE TRIGGER t BEFORE INSERT ON removed BEGIN SELECT raise(ABORT, 'full'); END")
    with pytest.raises(Error, match="full"):
        sum(retention.by_age(store, 999 * SECOND))
    assert check(path) == (200, 0)
