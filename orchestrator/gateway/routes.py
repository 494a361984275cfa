"""The gateway's HTTP routes."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator.api import operations
from orchestrator.api.http import json_response, read_object
from orchestrator.gateway.fan_out import COMPLETIONS, GENERATE
from orchestrator.gateway.fleet import Worker
from orchestrator.gateway.gateway import Gateway
from orchestrator.gateway.upstream import Refused, together
from orchestrator.routing.router import DRAIN_POLL_SECONDS
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role

GATEWAY = web.AppKey("gateway", Gateway)

_routes = web.RouteTableDef()


def add_gateway_routes(app: web.Application, gateway: Gateway) -> None:
    app[GATEWAY] = gateway
    app.middlewares.append(_relay_refusals)
    app.add_routes(_routes)
    app.router.add_get("/health", operations.health)
    app.router.add_post(COMPLETIONS, gateway.generate)
    app.router.add_post("/v1/chat/completions", gateway.generate)
    if gateway.is_sglang:
        app.router.add_post(GENERATE, gateway.generate)
        app.router.add_post("/abort_request", _tell_every_worker)
        app.router.add_post("/flush_cache", _flush_cache)


@web.middleware
async def _relay_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refused:
        return json_response(refused.body, refused.status)


@_routes.get("/ready")
async def _ready(http: web.Request) -> web.Response:
    gateway = http.app[GATEWAY]
    if gateway.closing or not gateway.fleet.ready:
        raise RequestError("The workers are not ready.", status=503)
    return json_response({"status": "ready"})


@_routes.get("/v1/models")
async def _models(http: web.Request) -> web.Response:
    return json_response({"object": "list", "data": http.app[GATEWAY].fleet.model.models})


@_routes.post("/tokenize")
@_routes.post("/detokenize")
async def _ask_any_worker(http: web.Request) -> web.Response:
    gateway, body = http.app[GATEWAY], await read_object(http)
    for role in Role:
        for worker in gateway.fleet.usable(role):
            return json_response(await gateway.upstream(http).fetch(worker, body))
    raise RequestError("no worker is up to take this request", status=503)


async def _tell_every_worker(http: web.Request) -> web.Response:
    gateway = http.app[GATEWAY]
    body = await read_object(http) if http.can_read_body else {}
    async with together() as calls:
        for worker in gateway.fleet.workers:
            if worker.is_up:
                calls.create_task(gateway.upstream(http).send(worker, body))
    return json_response({"status": "sent"})


async def _flush_cache(http: web.Request) -> web.Response:
    fleet = http.app[GATEWAY].fleet
    for worker in fleet.workers:
        fleet.forget_prefixes(worker)
    return await _tell_every_worker(http)


@_routes.get("/workers")
async def _workers(http: web.Request) -> web.Response:
    return json_response({"workers": http.app[GATEWAY].fleet.describe()})


@_routes.post("/workers/{id}/drain")
async def _drain(http: web.Request) -> web.Response:
    worker = _named(http)
    worker.draining = True
    while worker.running:
        await asyncio.sleep(DRAIN_POLL_SECONDS)
        if not worker.draining:
            raise RequestError(f"{worker.listed.id} was resumed before it was empty", status=409)
    return _describe(http)


@_routes.post("/workers/{id}/resume")
async def _resume(http: web.Request) -> web.Response:
    _named(http).draining = False
    return _describe(http)


@_routes.post("/workers/{id}/role")
async def _role(http: web.Request) -> web.Response:
    raise RequestError(f"{_named(http).listed.id} is another engine's, and keeps its role", "role")


def _named(http: web.Request) -> Worker:
    name = http.match_info["id"]
    for worker in http.app[GATEWAY].fleet.workers:
        if worker.listed.id == name:
            return worker
    raise RequestError(f"there is no worker {name[:100]!r}; see /workers", "id", 404)


def _describe(http: web.Request) -> web.Response:
    ranks = http.app[GATEWAY].fleet.describe()
    return json_response({"workers": [r for r in ranks if r["id"] == http.match_info["id"]]})
