"""Servers that do what the last word of each target says: yes, no, slow or nonsense."""

import asyncio
import functools
import json
import socket
import ssl
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
from aiohttp import web

from ebpf_agent.deciders.pool import Deciders, Surroundings
from ebpf_agent.deciders.question import Answer, Question
from ebpf_agent.policy.decider_schema import Decider
from ebpf_agent.proto.agentguard_pb2 import EvaluationRequest, EvaluationResponse

SERVERS = "agentguard", "agentguard-http", "authzen"
COMMAND = [sys.executable, "-IS", str(Path(__file__).with_name("fake_command.py"))]
REASON = "Not this one."


def question(word="yes", **changes):
    fields = {"agent": "lead", "instance": "aa", "rule": "r", "op": "exec", "uid": 0}
    return Question(**fields | {"target": f"/bin/{word}"} | changes)


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return f"127.0.0.1:{unused.getsockname()[1]}"


class World:
    """Stands in for people, gateways and metrics."""

    def __init__(self):
        self.people, self.gateway, self.counted = [], [], []
        self.gateway_answer = Answer(True)
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.now = 0.0

    async def ask_person(self, question, config):
        self.people.append((question, config))
        await self.may_answer.wait()
        return Answer(True, approval="a1", approver="alice")

    async def ask_gateway(self, name, question):
        self.gateway.append(question)
        await self.may_answer.wait()
        if isinstance(self.gateway_answer, Exception):
            raise self.gateway_answer
        return self.gateway_answer

    def deciders(self, **configs):
        checked = {name: Decider.model_validate(config) for name, config in configs.items()}
        count = lambda *report: self.counted.append(report)  # noqa: E731
        surroundings = Surroundings(self.ask_person, self.ask_gateway, count)
        return Deciders(checked, surroundings, lambda: self.now)


@asynccontextmanager
async def asking(kind, world=None, **config):
    """Yields a function that puts a `question` to one decider."""
    config = json.loads(json.dumps({"kind": kind, "timeout": 30} | config, default=str))
    deciders = (world or World()).deciders(gate=config)
    await deciders.prepare()
    try:
        yield lambda *word, **changes: deciders.ask("gate", question(*word, **changes))
    finally:
        await deciders.close()


class Server:
    def __init__(self):
        self.address = ""
        self.bodies = []  # of every request
        self.tokens = []
        self.mishaps = []  # what the next requests get instead of an answer
        self.has_batches = True
        self.released = asyncio.Event()  # the slow get a yes then
        self.busy = self.busiest = 0

    async def _decide(self, target):
        word = target.rpartition("/")[2].partition(".")[0]
        if word == "slow":
            self.busy += 1
            self.busiest = max(self.busiest, self.busy)
            try:
                await self.released.wait()
            finally:
                self.busy -= 1
        return {"yes": True, "slow": True, "no": False}.get(word, "true")

    async def grpc(self, data, context):
        request = EvaluationRequest.FromString(data)
        self.bodies.append(request)
        self.tokens.append(dict(context.invocation_metadata()).get("authorization"))
        if self.mishaps:
            await context.abort(*self.mishaps.pop(0))
        if (decision := await self._decide(request.resource.id)) == "true":
            return b"\x08\x01\xff"
        reply = EvaluationResponse(decision=decision, reason="" if decision else REASON)
        return reply.SerializeToString()

    async def http(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.tokens.append(request.headers.get("Authorization"))
        if self.mishaps:
            return self.mishaps.pop(0)
        if request.path.endswith("/evaluation"):
            return web.json_response(await self._evaluate(body))
        if not self.has_batches:
            raise web.HTTPNotFound
        answers = [await self._evaluate(each) for each in body["evaluations"]]
        return web.json_response({"evaluations": answers})

    async def _evaluate(self, body):
        decision = await self._decide(body["resource"]["id"])
        reason = {} if decision else {"reason": REASON}
        return {"decision": decision} | (
            {"context": reason} if "name" in body["action"] else reason
        )


@asynccontextmanager
async def serving(kind, address="127.0.0.1:0", pem=None, client_ca=None):
    """`pem` is a file with a key and its certificate; `client_ca` makes the TLS mutual."""
    server = Server()
    start = _start_grpc if kind == "agentguard" else _start_http
    port, stop = await start(server, address, pem, client_ca)
    server.address = address if address.startswith("unix:") else f"127.0.0.1:{port}"
    try:
        yield server
    finally:
        server.released.set()
        await stop()


async def _start_grpc(server, address, pem, client_ca):
    methods = {"Evaluation": grpc.unary_unary_rpc_method_handler(server.grpc)}
    service = grpc.method_handlers_generic_handler("agentguard.v1.AccessEvaluation", methods)
    listener = grpc.aio.server(handlers=[service])
    if pem:
        roots = client_ca and client_ca.read_bytes()
        credentials = grpc.ssl_server_credentials([(pem.read_bytes(),) * 2], roots, bool(roots))
        port = listener.add_secure_port(address, credentials)
    else:
        port = listener.add_insecure_port(address)
    await listener.start()
    return port, lambda: listener.stop(None)


async def _start_http(server, address, pem, client_ca):
    app = web.Application(client_max_size=64 << 10)
    app.router.add_post("/access/v1/{endpoint:evaluations?}", server.http)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    tls = None
    if pem:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pem)
    if client_ca:
        tls.load_verify_locations(client_ca)
        tls.verify_mode = ssl.CERT_REQUIRED
    host, _, place = address.partition(":")
    if host == "unix":
        await web.UnixSite(runner, place).start()
    else:
        await web.TCPSite(runner, host, int(place), ssl_context=tls).start()
    return runner.addresses[0][1], runner.cleanup


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def in_loop(test):
    """Lets pytest run a coroutine, which fails if it leaves anything for the loop to report."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        reports = []
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda _, report: reports.append(report))
            runner.run(asyncio.wait_for(test(*args, **kwargs), 60))
        assert not reports

    return run
