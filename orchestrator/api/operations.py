"""Routes for probes and operators."""

from aiohttp import web

from orchestrator.api.http import SERVICE, json_response
from wire_protocol.errors import RequestError

routes = web.RouteTableDef()


@routes.get("/health")
async def health(http: web.Request) -> web.Response:
    return json_response({"status": "alive"})


@routes.get("/ready")
async def ready(http: web.Request) -> web.Response:
    if not http.app[SERVICE].pools.ready:
        raise RequestError("The workers are not ready.", status=503)
    return json_response({"status": "ready"})


@routes.get("/workers")
async def workers(http: web.Request) -> web.Response:
    return json_response({"workers": http.app[SERVICE].pools.workers()})


@routes.get("/rooms")
async def rooms(http: web.Request) -> web.Response:
    return json_response({"rooms": http.app[SERVICE].pools.rooms()})


@routes.post("/flush_cache")
async def flush_cache(http: web.Request) -> web.Response:
    http.app[SERVICE].pools.flush_cache()
    return json_response({"status": "flushed"})
