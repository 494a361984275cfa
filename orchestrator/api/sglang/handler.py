"""The routes of the native API."""

from aiohttp import web

from orchestrator.api.errors import spelled_as
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_fields, read_object
from orchestrator.api.http.responses import json_response
from orchestrator.api.sglang.reply import GenerateReply
from orchestrator.api.sglang.request import read_generate

routes = web.RouteTableDef()


@routes.post("/generate")
async def generate(http: web.Request) -> web.StreamResponse:
    body = read_generate(await read_object(http), http)
    with spelled_as(body.spelling):
        service = http.app[SERVICE]
        requests = await service.inputs.with_images(body.requests, "image_data")
        batch = await service.prepare_batch(requests)
        return await GenerateReply(http, body).run(batch)


@routes.post("/open_session")
async def open_session(http: web.Request) -> web.Response:
    body = await read_fields(http)
    session_id = body.take("session_id", str)
    body.take("capacity_of_str_len", int)  # SGLang requires this hint, and does not use it either.
    body.finish(neutral={"streaming": False})
    return json_response(http.app[SERVICE].sessions.open(session_id))


@routes.post("/close_session")
async def close_session(http: web.Request) -> web.Response:
    body = await read_fields(http)
    session_id = body.require("session_id", str)
    body.finish()
    return json_response({"closed": http.app[SERVICE].sessions.close(session_id)})


@routes.post("/abort_request")
async def abort_request(http: web.Request) -> web.Response:
    body = await read_fields(http)
    rid = None if body.take("abort_all", bool) else body.require("rid", str)
    body.finish(harmless=["rid"])
    service = http.app[SERVICE]
    count = service.abort(rid)
    if service.abort_in_fronts:
        count += await service.abort_in_fronts(rid)
    return json_response({"aborted": count})
