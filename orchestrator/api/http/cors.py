"""Lets the pages of `--allowed-origins` call the API from a browser."""

from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from orchestrator.observability import request_ids

_PREFLIGHT_SECONDS = 600


def is_allowed(origin: str, allowed: Collection[str]) -> bool:
    return origin.isascii() and ("*" in allowed or origin.lower() in allowed)


def allow_origins(app: web.Application, allowed: Collection[str]) -> None:
    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answers a preflight before the key is checked, since browsers send no key with one."""
        origin = request.headers.get(hdrs.ORIGIN)
        if request.method != hdrs.METH_OPTIONS or not origin or not is_allowed(origin, allowed):
            return await handler(request)
        asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        headers = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST, DELETE",
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: asked if asked.isascii() else "",
            hdrs.ACCESS_CONTROL_MAX_AGE: str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def on_response(http: web.Request, response: web.StreamResponse) -> None:
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if (origin := http.headers.get(hdrs.ORIGIN)) and is_allowed(origin, allowed):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            exposed = f"{request_ids.HEADER}, {hdrs.RETRY_AFTER}"
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = exposed

    app.middlewares.insert(0, preflight)
    app.on_response_prepare.append(on_response)
