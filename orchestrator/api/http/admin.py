"""Routes for probes and operators."""

from typing import cast

from aiohttp import web
from msgspec.structs import replace

from orchestrator.api.http.app_keys import POOLS, SERVICE
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.body import read_fields
from orchestrator.api.http.responses import json_response
from orchestrator.router.contract import Pools
from orchestrator.version import version
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role

probes, routes, admin_routes = web.RouteTableDef(), web.RouteTableDef(), web.RouteTableDef()


def add_fleet_routes(app: web.Application, pools: Pools) -> None:
    """Adds the routes that hold for any engine to an application that has no dialects."""
    app[POOLS] = pools
    tables = {Audience.PUBLIC: probes, Audience.TENANTS: routes, Audience.ADMIN: admin_routes}
    for audience, table in tables.items():
        defined = cast(list[web.RouteDef], table)
        add_routes(app, audience, (r for r in defined if r.handler not in (rooms, profile)))


@probes.get("/health")
async def health(http: web.Request) -> web.Response:
    return json_response({"status": "alive"})


@probes.get("/ready")
async def ready(http: web.Request) -> web.Response:
    if not http.app[POOLS].ready:
        raise RequestError("The workers are not ready.", status=503)
    return json_response({"status": "ready"})


@routes.get("/version")
async def get_version(http: web.Request) -> web.Response:
    return json_response({"version": version()})


@routes.get("/workers")
async def workers(http: web.Request) -> web.Response:
    return json_response({"workers": http.app[POOLS].workers()})


@admin_routes.post("/workers/{id}/drain")
async def drain(http: web.Request) -> web.Response:
    await _expect_no_fields(http)
    await http.app[POOLS].drain(http.match_info["id"])
    return _describe_group(http)


@admin_routes.post("/workers/{id}/resume")
async def resume(http: web.Request) -> web.Response:
    await _expect_no_fields(http)
    http.app[POOLS].resume(http.match_info["id"])
    return _describe_group(http)


@admin_routes.post("/workers/{id}/role")
async def set_role(http: web.Request) -> web.Response:
    body = await read_fields(http)
    role = body.require("role", Role)
    body.finish()
    http.app[POOLS].set_role(http.match_info["id"], role)
    return _describe_group(http)


@routes.get("/rooms")
async def rooms(http: web.Request) -> web.Response:
    return json_response({"rooms": http.app[POOLS].rooms()})


@routes.get("/profile")
async def profile(http: web.Request) -> web.Response:
    service = http.app[SERVICE]
    return json_response(replace(service.pools.profile(), model=service.model_name))


@admin_routes.post("/flush_cache")
async def flush_cache(http: web.Request) -> web.Response:
    await http.app[POOLS].flush_cache()
    return json_response({"status": "flushed"})


async def _expect_no_fields(http: web.Request) -> None:
    if http.can_read_body:
        (await read_fields(http)).finish()


def _describe_group(http: web.Request) -> web.Response:
    ranks = http.app[POOLS].workers()
    return json_response({"workers": [r for r in ranks if r["id"] == http.match_info["id"]]})
