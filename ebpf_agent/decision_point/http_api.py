"""AuthZEN 1.0 and agentguard's dialect of it, which share their paths."""

import codecs
import secrets
from typing import Literal

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ebpf_agent.decision_point.query import MAX_BYTES, Decision, Query, Record, decode
from ebpf_agent.decision_point.service import DecisionPoint
from ebpf_agent.errors import Error, InputError

MAX_BATCH = 1000
MAX_EXPANDED = 4 * MAX_BYTES  # of a batch, with its defaults written into each item

SINGLE = "/access/v1/evaluation"
BATCH = "/access/v1/evaluations"
DISCOVERY = "/.well-known/authzen-configuration"
_PUBLIC = {DISCOVERY, "/healthz", "/readyz"}
_POINT = web.AppKey("point", DecisionPoint)

_Semantic = Literal["execute_all", "deny_on_first_deny", "permit_on_first_permit"]
_STOP_AT: dict[str | None, bool] = {"deny_on_first_deny": False, "permit_on_first_permit": True}


class _Options(msgspec.Struct):
    evaluations_semantic: _Semantic | None = None


class _Batch(msgspec.Struct):
    evaluations: list[Record] | None = None
    options: _Options | None = None
    evaluation_semantics: _Semantic | None = None  # agentguard's


def application(point: DecisionPoint) -> web.Application:
    app = web.Application(client_max_size=MAX_BYTES, middlewares=[_guard])
    app[_POINT] = point
    app.on_response_prepare.append(_correlate)
    app.router.add_post(SINGLE, _single)
    app.router.add_post(BATCH, _batch)
    app.router.add_get(DISCOVERY, _discovery)
    app.router.add_get("/healthz", _health)
    app.router.add_get("/readyz", _readiness)
    app.router.add_get("/metrics", _metrics)
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    authorization = request.headers.get("Authorization", "")
    if request.path not in _PUBLIC and not request.app[_POINT].admits(authorization):
        raise web.HTTPUnauthorized(
            text="Send a valid bearer token.", headers={"WWW-Authenticate": "Bearer"}
        )
    try:
        return await handler(request)
    except Error as error:
        return web.Response(status=400 if isinstance(error, InputError) else 500, text=str(error))


async def _correlate(request: web.Request, response: web.StreamResponse) -> None:
    if identifier := _header(request, "X-Request-ID"):
        response.headers["X-Request-ID"] = identifier


def _header(request: web.Request, name: str) -> str | None:
    return request.headers.get(name, "").encode(errors="replace").decode() or None


async def _single(request: web.Request) -> web.Response:
    return await _answer_one(request, await _body(request))


async def _batch(request: web.Request) -> web.Response:
    body = await _body(request)
    batch = _convert(body, _Batch)
    if isinstance(batch, InputError):
        raise batch
    defaults = _fields(body)
    if not batch.evaluations and (defaults or batch.evaluations is None):
        return await _answer_one(request, body)
    items = batch.evaluations or []
    _check_size(items, defaults)
    semantic = (batch.options or _Options()).evaluations_semantic or batch.evaluation_semantics
    queries = (_convert(defaults | _fields(item), Query) for item in items)
    call = _call(request)
    outcomes = await request.app[_POINT].decide(queries, call, _STOP_AT.get(semantic))
    return _reply({"evaluations": [_decision(outcome) for outcome in outcomes]}, call)


async def _answer_one(request: web.Request, body: Record) -> web.Response:
    call = _call(request)
    [outcome] = await request.app[_POINT].decide([_convert(body, Query)], call)
    if isinstance(outcome, InputError):
        raise outcome
    return _reply(_decision(outcome), call)


async def _body(request: web.Request) -> Record:
    if request.content_type != "application/json":
        raise InputError("Content-Type must be application/json.")
    if (request.content_length or 0) > MAX_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BYTES, request.content_length or 0)
    return decode((await request.read()).removeprefix(codecs.BOM_UTF8), Record, "the body")


def _convert[T](value: Record, shape: type[T]) -> T | InputError:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        return InputError(str(error))


def _fields(item: Record) -> Record:
    return {key: item[key] for key in Query.__struct_fields__ if item.get(key) is not None}


def _check_size(items: list[Record], defaults: Record) -> None:
    if len(items) > MAX_BATCH:
        text = f"A batch may have at most {MAX_BATCH} evaluations."
        raise web.HTTPRequestEntityTooLarge(MAX_BATCH, len(items), text=text)
    sizes = {key: len(msgspec.json.encode(value)) for key, value in defaults.items()}
    inherited = sum(sizes[key] for item in items for key in sizes if item.get(key) is None)
    if inherited > MAX_EXPANDED:
        text = f"A batch's items may inherit at most {MAX_EXPANDED} bytes in all."
        raise web.HTTPRequestEntityTooLarge(MAX_EXPANDED, inherited, text=text)


def _call(request: web.Request) -> Record:
    return {
        "protocol": "http",
        "request_id": _header(request, "X-Request-ID"),
        "traceparent": _header(request, "traceparent"),
        "span_id": secrets.token_hex(8),
    }


def _decision(outcome: Decision | InputError) -> Record:
    """agentguard reads the reason at the top and AuthZEN in the context; each ignores the other."""
    if isinstance(outcome, InputError):
        context = {"error": {"status": 400, "message": str(outcome)}}
        return {"decision": False, "reason": str(outcome), "context": context}
    if outcome.allowed:
        return {"decision": True}
    return {"decision": False, "reason": outcome.reason, "context": {"reason": outcome.reason}}


def _reply(body: Record, call: Record | None = None) -> web.Response:
    headers = {"x-agentguard-span-id": call["span_id"]} if call else None
    return web.Response(
        body=msgspec.json.encode(body), content_type="application/json", headers=headers
    )


async def _discovery(request: web.Request) -> web.Response:
    # A client must find the very URL that it used, which only its Host header tells.
    base = f"{request.scheme}://{_header(request, 'Host') or request.host}"
    return _reply(
        {
            "policy_decision_point": base,
            "access_evaluation_endpoint": base + SINGLE,
            "access_evaluations_endpoint": base + BATCH,
        }
    )


async def _health(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _readiness(request: web.Request) -> web.Response:
    if not request.app[_POINT].ready:
        raise web.HTTPServiceUnavailable(text="The decision log can't be written.\n")
    return web.Response(text="ok\n")


async def _metrics(request: web.Request) -> web.Response:
    body = generate_latest(request.app[_POINT].metrics)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
