"""The parsers of DNS, TLS and HTTP, built natively under sanitizers, with seeded fuzzing."""

import random
import re
import struct
import subprocess
from pathlib import Path

import pytest

from tests.wire import answer, client_hello, framed, in_records, query, request

DIRECT, PROXY, QUERIES, ANSWERS = (0, 0), (0, 1), (4, 0), (5, 0)


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    program = tmp_path_factory.mktemp("parsers") / "parsers"
    source = Path(__file__).parent / "probes/parsers.c"
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", "-O1", *checks, "-o", program, source], check=True)

    def run(*cases):
        data = b"".join(struct.pack("=2BI", *kind, len(text)) + text for kind, text in cases)
        output = subprocess.check_output(
            [program], input=data, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )
        return [line.split() for line in output.decode().splitlines()]

    return run


def post(*fields, body):
    return request("http://a.example/", None, *fields, method="POST", body=body)


A, B = "request=a.example:80/0", "request=b.example:80/0"
NEXT = request("http://b.example/")
TUNNEL = request("a.example:443", method="CONNECT")
EXAMPLES = [
    (QUERIES, framed(query("A.Example")) + framed(query("b")), ["name=a.example", "name=b"]),
    (QUERIES, framed(query("a b.example")), ["nonsense"]),
    (QUERIES, framed(query("a.example")[:-3]), ["nonsense"]),
    (QUERIES, framed(query("a.example").replace(b"\1a\7", b"\11a.")), ["nonsense"]),
    (QUERIES, framed(answer("a.example")), ["nonsense"]),
    (
        ANSWERS,
        framed(answer("a.example", "192.0.2.1", "2001:db8::1", aliases=["b.example"])),
        ["name=a.example", "address=::ffff:192.0.2.1", "address=2001:db8::1"],
    ),
    (DIRECT, client_hello("a.example"), ["name=a.example"]),
    (DIRECT, client_hello(None), []),
    (DIRECT, b"\x15\3\3\0\2\1\x5a" + client_hello("a.example"), ["name=a.example"]),
    (DIRECT, b"SSH-2.0-OpenSSH_9.2 Debian\r\n" + request("/", "a.example"), []),
    (DIRECT, b"\r\n" + request("/", "A.example.:8080") * 2, ["name=a.example"] * 2),
    (DIRECT, request("/", "[::1]:8080"), []),
    (DIRECT, request("http://b.example/", "a.example"), ["name=b.example", "name=a.example"]),
    (DIRECT, request("/", None, "Host : a.example"), ["nonsense"]),
    (DIRECT, request("/", "a.example b.example"), ["nonsense"]),
    (PROXY, TUNNEL + client_hello("b.example"), ["request=a.example:443/0", "name=b.example"]),
    (PROXY, TUNNEL + NEXT, ["request=a.example:443/0", B]),
    (PROXY, request("https://192.0.2.1/"), ["request=192.0.2.1:443/1"]),
    (PROXY, request("http://0x7f.1:81/"), ["request=0x7f.1:81/2"]),
    (PROXY, request("http://010.0.0.1/"), ["request=010.0.0.1:80/2"]),
    (PROXY, request("http://a.example@b.example/"), ["nonsense"]),
    (PROXY, request("/", "a.example"), ["nonsense"]),
    (PROXY, client_hello("a.example"), ["nonsense"]),
    (PROXY, post(f"Content-Length: {len(NEXT)}", body=NEXT) + NEXT, [A, B]),
    (PROXY, post(f"X-Abcdt-Length: {len(NEXT)}", body=NEXT), [A, B]),
    (
        PROXY,
        post("transfer-encoding: Chunked", body=b"A;x\r\n0123456789\r\n0\r\n\r\n") + NEXT,
        [A, B],
    ),
    (PROXY, post("Transfer-Encoding: chunked", "Content-Length: 1", body=b""), [A, "nonsense"]),
    (PROXY, post("Content-Length: 1", "Content-Length: 2", body=b""), [A, "nonsense"]),
]


def test_examples(parse):
    assert parse(*(example[:2] for example in EXAMPLES)) == [found for *_, found in EXAMPLES]


def random_name(rng):
    labels = (
        "".join(rng.choices("abz09-_", k=rng.randint(1, 40))) for _ in range(rng.randint(1, 5))
    )
    return ".".join([*labels, "example"])


def test_any_name_is_found_however_it_is_wrapped(parse):
    rng = random.Random(1)
    for _ in range(40):
        name, address = random_name(rng), f"192.0.2.{rng.randrange(256)}"
        aliases = [random_name(rng) for _ in range(rng.randrange(4))]
        assert parse(
            (QUERIES, framed(query(name))),
            (DIRECT, in_records(client_hello(name), rng.randint(1, 80))),
            (DIRECT, request("/", name)),
            (ANSWERS, framed(answer(name, address, aliases=aliases))),
        ) == [[f"name={name}"]] * 3 + [[f"name={name}", f"address=::ffff:{address}"]]


def mutated(rng, text):
    data = bytearray(text)
    for _ in range(rng.randint(1, 6)):
        at, size = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 1, 2, 30])
        data[at : at + size] = rng.choice([b"", rng.randbytes(size), b"\xff" * size, b"a" * 300])
    return bytes(data)


def test_damaged_messages_stay_in_bounds_and_yield_only_plain_names(parse):
    rng = random.Random(2)
    cases = [(kind, mutated(rng, text)) for kind, text, _ in rng.choices(EXAMPLES, k=30_000)]
    results = parse(*cases)
    plain = r"nonsense|address=[0-9a-f:.]+|(name|request)=[a-z0-9_.-]{0,254}(:\d+/\d)?"
    assert len(results) == len(cases)
    assert all(re.fullmatch(plain, finding) for found in results for finding in found)
    assert 1000 < sum("nonsense" in found for found in results) < 29_000
