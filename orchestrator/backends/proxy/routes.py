"""The gateway's HTTP routes."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator import tenants
from orchestrator.api.http import admin
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.body import read_fields, read_object
from orchestrator.api.http.responses import json_response
from orchestrator.backends.proxy import tenancy
from orchestrator.backends.proxy.fan_out import COMPLETIONS, GENERATE
from orchestrator.backends.proxy.fleet import Worker
from orchestrator.backends.proxy.gateway import Gateway
from orchestrator.backends.proxy.upstream import Json, Refused, together
from orchestrator.router.router import DRAIN_POLL_SECONDS
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role

GATEWAY = web.AppKey("gateway", Gateway)

_probes, _routes, _admin_routes = web.RouteTableDef(), web.RouteTableDef(), web.RouteTableDef()


def add_gateway_routes(app: web.Application, gateway: Gateway) -> None:
    app[GATEWAY] = gateway
    app.middlewares.append(_relay_refusals)
    add_routes(app, Audience.PUBLIC, [web.get("/health", admin.health), *_probes])
    add_routes(app, Audience.ADMIN, _admin_routes)
    routes = [*_routes, web.get("/version", admin.get_version)]
    routes += [web.post(path, gateway.generate) for path in (COMPLETIONS, "/v1/chat/completions")]
    if gateway.is_sglang:
        routes += [web.post(GENERATE, gateway.generate), web.post("/abort_request", _abort)]
        add_routes(app, Audience.ADMIN, [web.post("/flush_cache", _flush_cache)])
    add_routes(app, Audience.TENANTS, routes)


@web.middleware
async def _relay_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refused:
        return json_response(refused.body, refused.status)


@_probes.get("/ready")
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


async def _abort(http: web.Request) -> web.Response:
    tenant = tenants.current()
    if tenant.among == 1 or tenant.is_admin:
        return await _tell_every_worker(http)
    body = await read_fields(http)
    if body.take("abort_all", bool):
        parts = http.app[GATEWAY].parts_of(tenant)
        rids = {rid for part in parts for rid in tenancy.rids_of(part.body)}
    else:
        rids = {tenancy.own_rid(tenant, body.require("rid", str))}
    for rid in rids:
        await _send_to_all(http, {"rid": rid})
    return json_response({"status": "sent"})


async def _tell_every_worker(http: web.Request) -> web.Response:
    await _send_to_all(http, await read_object(http) if http.body_exists else {})
    return json_response({"status": "sent"})


async def _send_to_all(http: web.Request, body: Json) -> None:
    gateway = http.app[GATEWAY]
    async with together() as calls:
        for worker in gateway.fleet.workers:
            if worker.is_up:
                calls.create_task(gateway.upstream(http).send(worker, body))


async def _flush_cache(http: web.Request) -> web.Response:
    fleet = http.app[GATEWAY].fleet
    for worker in fleet.workers:
        fleet.forget_prefixes(worker)
    return await _tell_every_worker(http)


@_routes.get("/workers")
async def _workers(http: web.Request) -> web.Response:
    return json_response({"workers": http.app[GATEWAY].fleet.describe()})


@_admin_routes.post("/workers/{id}/drain")
async def _drain(http: web.Request) -> web.Response:
    worker = _named(http)
    worker.draining = True
    while worker.running:
        await asyncio.sleep(DRAIN_POLL_SECONDS)
        if not worker.draining:
            raise RequestError(f"{worker.listed.id} was resumed before it was empty", status=409)
    return _describe(http)


@_admin_routes.post("/workers/{id}/resume")
async def _resume(http: web.Request) -> web.Response:
    _named(http).draining = False
    return _describe(http)


@_admin_routes.post("/workers/{id}/role")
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
