"""The kinds that ask a server, against fake servers on loopback."""

import asyncio
import json
from contextlib import asynccontextmanager

import grpc
import pytest
import trustme
from aiohttp import web

from ebpf_agent.deciders.question import Answer, DeciderError
from ebpf_agent.errors import InputError
from tests.fake_deciders import REASON, SERVERS, asking, in_loop, serving, until, unused_address

YES, NO = Answer(True), Answer(False, REASON)
each_kind = pytest.mark.parametrize("kind", SERVERS)
each_http_kind = pytest.mark.parametrize("kind", SERVERS[1:])


@asynccontextmanager
async def connected(kind, **config):
    async with serving(kind) as server, asking(kind, address=server.address, **config) as ask:
        yield server, ask


def refusal(kind, *, transient, text="Sorry"):
    if kind == "agentguard":
        return grpc.StatusCode.UNAVAILABLE if transient else grpc.StatusCode.INTERNAL, text
    return web.Response(status=503 if transient else 500, text=text)


@each_kind
@in_loop
async def test_yes_no_and_nonsense(kind, tmp_path):
    for address in "127.0.0.1:0", f"unix:{tmp_path}/s":
        async with serving(kind, address) as server, asking(kind, address=server.address) as ask:
            assert (await ask("yes", args=["\udcff"]), await ask("no")) == (YES, NO)
            with pytest.raises(DeciderError, match="sent no"):
                await ask("nonsense")
            assert len(server.bodies) == 3


@each_kind
@in_loop
async def test_slow_and_down(kind):
    async with connected(kind, timeout="100ms") as (server, ask):
        with pytest.raises(DeciderError, match=r"timed out after 0\.1s\.$"):
            await ask("slow")
        await until(lambda: not server.busy)
    async with asking(kind, address=unused_address(), timeout="300ms") as ask:
        with pytest.raises(DeciderError, match=r"can't be reached.*(refused|Connect call failed)"):
            await ask()


@each_kind
@in_loop
async def test_a_question_outlasts_a_restart(kind):
    address = unused_address()
    async with asking(kind, address=address, retries=5) as ask:
        async with serving(kind, address):
            assert await ask() == YES
        waiting = asyncio.create_task(ask())
        await asyncio.sleep(0.02)
        async with serving(kind, address):
            assert await waiting == YES


@each_kind
@in_loop
async def test_retries_are_bounded_and_only_for_what_may_pass(kind):
    async with connected(kind, retries=1) as (server, ask):
        server.mishaps = [refusal(kind, transient=each) for each in (True, True, False, True)]
        for requests in 2, 3:
            with pytest.raises(DeciderError, match=r"failed with .*Sorry"):
                await ask()
            assert len(server.bodies) == requests
        assert await ask() == YES


@each_http_kind
@in_loop
async def test_only_an_explicit_yes_allows(kind):
    yes = '{"decision": true}'
    bodies = ["", "true", "{}", f"[{yes}]", '{"decision": 1}', '{"decision": null}', yes[:-1]]
    bodies += [yes + "x", '{"x":' * 100_000, yes + " " * (2 << 20), '{"allow": true}']
    async with connected(kind) as (server, ask):
        server.mishaps = [web.Response(text=body) for body in bodies]
        server.mishaps += [
            web.Response(status=status, text=yes, headers={"Location": "/access/v1/evaluation"})
            for status in (202, 307, 403)
        ]
        while server.mishaps:
            with pytest.raises(DeciderError):
                await ask()


@in_loop
async def test_authzen_errors_and_reasons():
    contexts = {"error": {"status": 500, "message": "Oops"}}, {"reason_user": {"en": "Never."}}
    async with connected("authzen") as (server, ask):
        server.mishaps = [web.json_response({"decision": False, "context": c}) for c in contexts]
        with pytest.raises(DeciderError, match="Oops"):
            await ask()
        assert await ask() == Answer(False, "Never.")


@pytest.mark.parametrize("kind", SERVERS[:2])
@in_loop
async def test_the_shapes_of_context(kind):
    contexts = []
    for shape in "flat", "nested":
        async with connected(kind, context=shape) as (server, ask):
            await ask(args=["a b"], marks=["m"])
        [body] = server.bodies
        contexts.append(json.loads(body.context_json) if kind == "agentguard" else body["context"])
        assert contexts[-1].pop("session")["ts"] > 0
    flat, nested = contexts
    assert nested == {"args": flat}
    assert (flat["args"], flat["command"], flat["marks"]) == (["a b"], "'a b'", ["m"])


@each_kind
@in_loop
async def test_two_hundred_at_once_each_get_their_own_answer(kind):
    words = [f"{'no' if n % 3 else 'yes'}.{n}" for n in range(200)]
    async with connected(kind) as (server, ask):
        answers = await asyncio.gather(*map(ask, words))
    assert answers == [NO if n % 3 else YES for n in range(200)]
    assert len(server.bodies) == 200 if kind == "agentguard" else len(server.bodies) < 20


@each_http_kind
@in_loop
async def test_the_limits_of_a_batch(kind):
    async with connected(kind, concurrency=1, batch=10) as (server, ask):
        await asyncio.gather(*(ask(f"yes.{n}") for n in range(21)))
        assert [len(body.get("evaluations", [body])) for body in server.bodies] == [1, 10, 10]
        server.bodies.clear()
        await asyncio.gather(*(ask(f"yes.{n}", args=["x" * 5000]) for n in range(21)))
        assert 3 < len(server.bodies) < 21
        assert max(len(json.dumps(body)) for body in server.bodies) < 64 << 10


@each_http_kind
@in_loop
async def test_a_bad_batch_costs_no_other_question_its_answer(kind):
    async with connected(kind, concurrency=1) as (server, ask):
        *answers, error = await asyncio.gather(
            *map(ask, ["yes", "yes.1", "no", "nonsense"]), return_exceptions=True
        )
        assert answers == [YES, YES, NO] and isinstance(error, DeciderError)
        too_few = {"evaluations": [{"decision": True}]}
        server.mishaps = [web.json_response({"decision": True}), web.json_response(too_few)]
        assert await asyncio.gather(*map(ask, ["yes", "no", "no.1"])) == [YES, NO, NO]
        server.has_batches = False
        assert await asyncio.gather(*map(ask, ["yes", "yes.1", "no"])) == [YES, YES, NO]


@in_loop
async def test_agentguard_gets_no_batch_whose_entities_matter():
    async with connected("agentguard-http", concurrency=1) as (server, ask):
        family = {"agent": "lead/sub", "lineage": ["lead", "lead/sub"]}
        await asyncio.gather(*(ask(f"yes.{n}", **family) for n in range(5)))
    parents = [body["entities"][1]["parents"] for body in server.bodies]
    assert parents == [[{"type": "Agent", "id": "lead"}]] * 5


@in_loop
async def test_an_authzen_batch_has_each_subject_and_resource_once():
    async with connected("authzen", concurrency=1) as (server, ask):
        await asyncio.gather(*(ask(f"yes.{n % 3}", args=[str(n)]) for n in range(7)))
    assert [len(body.get("evaluations", [body])) for body in server.bodies] == [1, 3, 3]


@each_kind
@in_loop
async def test_a_noisy_agent_leaves_a_quiet_one_its_turn(kind):
    async with connected(kind, concurrency=4) as (server, ask):
        noise = asyncio.gather(*(ask(f"slow.{n}") for n in range(50)))
        await until(lambda: server.busy == 3)
        assert await ask(instance="quiet") == YES
        others = asyncio.gather(*(ask("slow", instance=f"other{n}") for n in range(5)))
        await until(lambda: server.busy == 4)
        await asyncio.sleep(0.05)
        server.released.set()
        await asyncio.gather(noise, others)
        assert server.busiest == 4


@each_kind
@in_loop
async def test_a_token_is_read_afresh_and_never_shown(kind, tmp_path):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbffirst-one\r\n")
    async with connected(kind, token_file=file) as (server, ask):
        await ask()
        file.write_text("second-one")
        server.mishaps = [refusal(kind, transient=False, text="What is second-one?")]
        with pytest.raises(DeciderError, match=r"What is \[REDACTED\]"):
            await ask()
        file.write_text("third-one\nX-More: 1")
        with pytest.raises(DeciderError, match="must hold one word"):
            await ask()
    assert server.tokens == ["Bearer first-one", "Bearer second-one"]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("pki"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca")
    trustme.CA().cert_pem.write_to_path(directory / "other-ca")
    for name in "server", "client":
        leaf = authority.issue_cert(f"{name}.example.com")
        leaf.private_key_and_cert_chain_pem.write_to_path(directory / name)
    return directory


@each_kind
@in_loop
async def test_mutual_tls(kind, pki):
    anonymous = {"ca_file": pki / "ca", "server_name": "server.example.com"}
    good = anonymous | {"cert_file": pki / "client", "key_file": pki / "client"}
    faulty = [good | {"ca_file": pki / "other-ca"}, good | {"server_name": "example.com"}]
    faulty += [anonymous, {"server_name": "server.example.com"}]
    async with serving(kind, pem=pki / "server", client_ca=pki / "ca") as server:
        for tls in faulty:
            async with asking(kind, address=server.address, tls=tls, timeout=0.2, retries=0) as ask:
                with pytest.raises(DeciderError):
                    await ask()
        assert not server.bodies
        for address in server.address, f"https://{server.address}":
            async with asking(kind, address=address, tls=good) as ask:
                assert await ask() == YES
    async with (
        serving(kind, pem=pki / "server") as server,
        asking(kind, address=server.address, tls=anonymous) as ask,
    ):
        assert await ask() == YES


@each_kind
@in_loop
async def test_bad_files_refuse_the_policy(kind, pki):
    for config, cause in [
        ({"token_file": pki / "missing"}, "Can't read .*missing: No such file"),
        ({"token_file": "/dev/zero"}, "not a regular file"),
        ({"tls": {"ca_file": __file__}}, "holds no certificate"),
        ({"tls": {"cert_file": pki / "client", "key_file": pki / "server"}}, "and its .* key"),
    ]:
        with pytest.raises(InputError, match=f"The decider gate can't be used. .*{cause}"):
            await asking(kind, address="127.0.0.1:1", **config).__aenter__()


@each_kind
@in_loop
async def test_proxy_variables_are_ignored(kind, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{unused_address()}")
    monkeypatch.setenv("no_proxy", "example.com")
    async with connected(kind) as (_, ask):
        assert await ask() == YES
