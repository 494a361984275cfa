"""The routes by which routers discover a worker, which its port serves beside the dialects."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator.api.http import admin
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.body import read_object
from orchestrator.api.http.responses import json_response
from orchestrator.backends.twinpool.membership import WorkerInfo
from orchestrator.standalone.channel import WorkerChannel
from orchestrator.standalone.legs import Legs
from wire_protocol.ranks import Heartbeat

_GENERATING = ("/generate", "/v1/completions", "/v1/chat/completions")


def add_worker_routes(
    app: web.Application,
    channel: WorkerChannel,
    legs: Legs,
    describe: Callable[[], WorkerInfo],
    folder: Path,
) -> None:
    @web.middleware
    async def as_worker(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health":  # SGLang's routers send work to whatever passes this.
            return await admin.ready(request)
        if request.path == "/version":  # They take whatever answers this for vLLM.
            raise web.HTTPNotFound
        if request.method != "POST" or request.path not in _GENERATING:
            return await handler(request)
        with legs.reading(await read_object(request)):
            return await handler(request)

    async def server_info(_: web.Request) -> web.Response:
        info = describe()
        return json_response(
            {
                "model_path": str(folder),
                "served_model_name": info.model_name,
                "disaggregation_mode": channel.role.value,
                "disaggregation_bootstrap_port": info.bootstrap.port,
                "dp_size": info.dp_size,
                "context_length": info.context_length,
                "twinpool": info,
            }
        )

    async def model_info(_: web.Request) -> web.Response:
        paths = dict.fromkeys(("model_path", "tokenizer_path"), str(folder))
        return json_response(paths | {"is_generation": True})

    async def loads(_: web.Request) -> web.Response:
        return json_response({"loads": [_load(beat) for beat in channel.beats]})

    async def old_loads(_: web.Request) -> web.Response:
        return json_response([_old_load(beat) for beat in channel.beats])

    app.middlewares.append(as_worker)
    routes = [
        *(web.get(prefix + "server_info", server_info) for prefix in ("/", "/get_")),
        *(web.get(prefix + "model_info", model_info) for prefix in ("/", "/get_")),
        web.get("/v1/loads", loads),
        web.get("/get_load", old_loads),
        web.get("/health_generate", admin.ready),
    ]
    add_routes(app, Audience.TENANTS, routes)


def _load(beat: Heartbeat) -> dict[str, Any]:
    return {
        "dp_rank": beat.dp_rank,
        "num_running_reqs": beat.running,
        "num_waiting_reqs": beat.waiting,
        "num_used_tokens": beat.tokens_in(beat.pages.held),
        "max_total_num_tokens": beat.tokens_in(beat.pages.total),
        "max_running_requests": beat.max_streams,
        "token_usage": beat.pages.held / beat.pages.total,
    }


def _old_load(beat: Heartbeat) -> dict[str, Any]:
    return {
        "dp_rank": beat.dp_rank,
        "num_reqs": beat.running + beat.waiting,
        "num_waiting_reqs": beat.waiting,
        "num_tokens": beat.tokens_in(beat.pages.held),
    }
