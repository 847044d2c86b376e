"""Ring records made of seeded random text come out whole."""

import json
import os
import random

from ebpf_agent import abi
from ebpf_agent.audit.records import Decoder
from tests.logs import to_json


def record(rng, op, flags, args, target, program, cwd):
    header = abi.Event(
        time=rng.getrandbits(50),
        pid=rng.getrandbits(22),
        instance=rng.getrandbits(32),
        generation=rng.getrandbits(32),
        rule=rng.randrange(abi.MAX_RULES),
        op=op,
        action=rng.choice(list(abi.Action)),
        flags=flags | rng.getrandbits(4),
        args_length=len(args),
        target_length=len(target),
        program_length=len(program),
        cwd_length=len(cwd),
    )
    return bytes(header) + args + target + program + cwd


def text(rng):
    return rng.randbytes(rng.choice([0, 1, 5, 40, 4000])).replace(b"\0", b"\xff")


def test_any_bytes_survive_decoding_and_json():
    rng, decoder = random.Random(3), Decoder("node", {}, {})
    for _ in range(1500):
        args = [text(rng) for _ in range(rng.randint(1, 4))]
        names = [b"/" + text(rng) for _ in range(3)]
        raw = record(rng, abi.Op.EXEC, 0, b"\0".join([*args, b""]), *names)
        [decoded] = decoder.decode([raw], 0)
        line = json.loads(to_json(decoded.event))
        assert [os.fsencode(line[key]) for key in ("target", "program", "cwd")] == names
        assert list(map(os.fsencode, line["args"])) == args


def test_any_peer_is_spelled_with_its_port():
    rng, decoder = random.Random(4), Decoder("node", {}, {})
    for _ in range(500):
        port, size = rng.getrandbits(16), rng.choice([0, 4, 16])
        target = port.to_bytes(2) + bytes([6 if size == 16 else 4]) + rng.randbytes(size)
        raw = record(rng, abi.Op.CONNECT, abi.EventFlag.ADDRESS, b"a.example", target, b"/p", b"")
        [decoded] = decoder.decode([raw], 0)
        assert decoded.event.host == "a.example" and decoded.event.target.endswith(f":{port}")


def test_only_records_that_differ_in_nothing_but_time_are_folded():
    one, other = (
        record(random.Random(5), abi.Op.READ, 0, b"", t, b"", b"") for t in (b"/a", b"/b")
    )
    later = (99).to_bytes(8, "little") + one[8:]
    decoded = Decoder("node", {}, {}).decode([one, other, later], 0)
    assert [(each.event.target, each.event.count) for each in decoded] == [("/a", 2), ("/b", 1)]
