"""What `audit verify` finds, for an intruder with and without the node's key."""

import json
import random
import shutil
from base64 import b64decode
from contextlib import closing
from hashlib import blake2b

import pytest
from click.testing import CliRunner

from ebpf_agent.audit import tree
from ebpf_agent.audit.store import Store
from ebpf_agent.audit.verify import TamperedError
from ebpf_agent.cli.main import main
from tests.logs import check, event, ids, tamper

pytestmark = pytest.mark.usefixtures("small_segments")

EDIT = "UPDATE events SET line = replace(line, 'deny', 'allow') WHERE id = {};"
REHASH = "UPDATE events SET hash = hash_of(line);"


def fill(store, count, target="/key"):
    store.append([event(target=target, verdict="deny") for _ in range(count)])
    store.append([event(op="checkpoint", more=store.checkpoint())])


def run(path, *arguments):
    return CliRunner().invoke(main, ["audit", *map(str, arguments), f"--state-dir={path.parent}"])


def alter(path, script):
    tamper(path, script, hash_of=lambda line: tree.hash_of(line.encode()))


@pytest.fixture
def log(path):
    """Of 130 records, left by a daemon that has stopped."""
    with closing(Store(path)) as store:
        fill(store, 129)
    return path


def test_the_tree_is_the_same_however_it_is_grown():
    rng, grown, leaves = random.Random(1), tree.Tree(), []
    for _ in range(60):
        new = [rng.randbytes(32) for _ in range(rng.choice([0, 1, 2, 3, 16, 70]))]
        grown, leaves = grown.extended(b"".join(new)), leaves + new
        assert list(grown.nodes()) == tree.collapse((i, 1, each) for i, each in enumerate(leaves))
    assert tree.Tree().extended(bytes(128)).peaks == blake2b(bytes(128)).digest()[:32]


def test_an_untouched_log_is_intact(log):
    result = run(log, "verify")
    assert (result.exit_code, result.output) == (0, "The log is intact: 130 records.\n")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (EDIT.format(1), "Record 1 was edited"),
        (EDIT.format(90) + EDIT.format(77), "Record 77 was edited"),
        (EDIT.format(77) + REHASH, "Record 77 was edited"),
        ("UPDATE events SET line = 5 WHERE id = 8", "Record 8 was edited"),
        ("UPDATE events SET hash = '' WHERE id = 8", "Record 8 was edited"),
        ("DELETE FROM events WHERE id = 1", "Record 1 is missing"),
        ("DELETE FROM events WHERE id BETWEEN 60 AND 70", "Record 60 is missing"),
        ("DELETE FROM events WHERE id > 120", "Record 121 is missing: the log was cut off"),
        ("DELETE FROM events; DELETE FROM segments", "Record 1 is missing: the log was cut off"),
        (
            "UPDATE events SET id = -id WHERE id IN (20, 30);"
            "UPDATE events SET id = 50 + id WHERE id < 0",
            "Record 20 is out of order",
        ),
        (
            "INSERT INTO events SELECT 131, replace(line, ':1,', ':131,'), '' FROM events LIMIT 1;"
            + REHASH,
            "Record 131 was added",
        ),
        ("UPDATE segments SET kinds = names WHERE last = 100", "from 51 to 100 may be hidden"),
        ("UPDATE segments SET latest = 0 WHERE last = 100", "from 51 to 100 may be hidden"),
        ("UPDATE segments SET ids = 1 WHERE last = 50", "from 1 to 50 may be hidden"),
        ("DELETE FROM segments WHERE last = 100", "Record 51 is hidden from queries"),
        ("DELETE FROM segments;" + EDIT.format(70) + REHASH, "from 65 to 128 differs"),
        ("DELETE FROM head", "head is not signed"),
        ("UPDATE head SET size = 'many'", "head is not signed"),
        ("DROP TABLE removed", "no such table"),
    ],
)
def test_tampering_is_found_and_no_restart_hides_it(log, script, message):
    alter(log, script)
    result = run(log, "verify")
    assert result.exit_code == 1 and message in result.output
    if "DROP" not in script:
        with closing(Store(log)) as store:
            fill(store, 60)
        assert run(log, "verify").exit_code == 1


def test_a_checkpoint_cannot_pass_for_the_head(log):
    checkpoint = json.loads(run(log, "checkpoint").output)
    tamper(
        log,
        "DELETE FROM events WHERE id = 130; DELETE FROM segments WHERE last = 130;"
        "UPDATE head SET size = 129, peaks = field('peaks'), signature = field('signature')",
        field=lambda name: b64decode(checkpoint[name]),
    )
    assert "head is not signed" in run(log, "verify").output
    with closing(Store(log)) as store:
        assert "audit verify" in store.warning


def test_an_index_built_from_a_line_that_was_then_put_back_is_found(log):
    alter(log, "DELETE FROM segments;" + EDIT.format(70))
    Store(log).close()
    alter(log, "UPDATE events SET line = replace(line, 'allow', 'deny') WHERE id = 70")
    with pytest.raises(TamperedError, match="Record 70"):
        check(log)


def test_copies_off_the_node_expose_an_intruder_who_has_the_key(log, tmp_path):
    earlier = shutil.copy(log, tmp_path / "earlier.db")
    with closing(Store(log)) as store:
        fill(store, 10)
    key, kept = tmp_path / "key", tmp_path / "kept"
    for file, command in (key, "key"), (kept, "checkpoint"):
        text = run(log, command).output + ('{"op": "read"}\n\n' if file is kept else "")
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    against = ["verify", "--key", key, "--checkpoint", kept]
    assert run(log, *against).output == "The log is intact: 141 records, true to 1 checkpoint.\n"

    shutil.copy(earlier, log)
    assert run(log, "verify").exit_code == 0
    assert "Record 131 is missing: the log was cut off" in run(log, *against).output

    with closing(Store(log)) as store:
        fill(store, 20, "/harmless")
    assert run(log, "verify").exit_code == 0
    assert "A record from 129 to 132 differs" in run(log, *against).output

    shutil.rmtree(log.parent)
    log.parent.mkdir()
    with closing(Store(log)) as store:
        fill(store, 200)
    assert run(log, "verify").exit_code == 0
    assert "not signed by this key" in run(log, "verify", "--key", key).output
    assert "not signed by this key" in run(log, "verify", "--checkpoint", kept).output


def test_a_log_that_has_vanished_is_remarked(log):
    log.unlink()
    assert run(log, "verify").exit_code == 1
    with closing(Store(log)) as store:
        assert "begins anew" in store.warning and ids(store) == []


@pytest.mark.parametrize("option", ["--key", "--checkpoint"])
def test_a_file_that_is_neither_is_bad_input(log, option):
    assert run(log, "verify", option, log.with_name("audit.key")).exit_code == 2
