"""Gives an HTTP application `/metrics`, `/overview`, the page at `/`, and request ids."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from importlib.resources import files
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.observability import request_ids
from orchestrator.observability.history import SLOT_SECONDS
from orchestrator.observability.metrics import RankMetrics
from orchestrator.observability.monitor import Monitor
from orchestrator.observability.overview import overview

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# The page's files hold no data, so they need no key.
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in (files("orchestrator.observability") / "page").iterdir()
    if file.name.rpartition(".")[2] in _TYPES
}
DATA_PATHS = ("/metrics", "/overview")
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def observe(
    app: web.Application,
    monitor: Monitor,
    workers: Callable[[], list[dict[str, Any]]],
    counts_responses: bool = True,
) -> None:
    """Adds the monitoring routes to a guarded app. `workers` gives the entries of `/workers`."""

    async def get_metrics(_: web.Request) -> web.Response:
        monitor.update()
        body = generate_latest(monitor.metrics.registry) + generate_latest(RankMetrics(workers()))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def get_overview(_: web.Request) -> web.Response:
        body = msgspec.json.encode(overview(monitor, workers()))
        headers = {"Cache-Control": "no-store"}
        return web.Response(body=body, content_type="application/json", headers=headers)

    async def keep_history(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(_update_for_ever(monitor))
        yield
        task.cancel()

    identify(app, monitor.count_response if counts_responses else None)
    app.cleanup_ctx.append(keep_history)
    add_routes(app, Audience.TENANTS, map(web.get, DATA_PATHS, (get_metrics, get_overview)))
    add_routes(app, Audience.PUBLIC, [web.get(path, _get_page_file) for path in PAGE_FILES])


def identify(app: web.Application, count: Callable[[str, int], None] | None) -> None:
    """Gives each request an id, and tells `count` the route and status of each response."""

    async def on_response(http: web.Request, response: web.StreamResponse) -> None:
        if caller := request_ids.current():
            response.headers[request_ids.HEADER] = caller.request_id
        if count:
            resource = http.match_info.route.resource
            count(resource.canonical if resource else "other", response.status)

    app.middlewares.insert(0, _identify)
    app.on_response_prepare.append(on_response)


@web.middleware
async def _identify(request: web.Request, handler: Handler) -> web.StreamResponse:
    request_ids.begin(request.headers)
    return await handler(request)


async def _get_page_file(http: web.Request) -> web.Response:
    file = PAGE_FILES[http.path]
    kind = _TYPES[file.name.rpartition(".")[2]]
    return web.Response(
        body=file.read_bytes(), content_type=kind, charset="utf-8", headers=_PAGE_HEADERS
    )


async def _update_for_ever(monitor: Monitor) -> None:
    while True:
        await asyncio.sleep(monitor.history.latest.start + SLOT_SECONDS - time.monotonic())
        monitor.update()
