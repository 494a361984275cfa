"""A front's HTTP application. It answers what needs no shared state, and relays the rest."""

from collections.abc import AsyncIterator

import aiohttp
import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from yarl import URL

from orchestrator import tenants
from orchestrator.api.core.service import Service
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.body import read_body
from orchestrator.api.http.monitoring import DATA_PATHS, PAGE_FILES
from orchestrator.api.http.responses import encode
from orchestrator.api.http.routing_fields import RANK_HEADER
from orchestrator.api.http_app import HUB_ROUTES, STATELESS_ROUTES, service_app
from orchestrator.api.sglang.handler import generate
from orchestrator.fronts.channel import FrontSetup
from orchestrator.fronts.remote_pools import shutting_down
from orchestrator.observability import request_ids

_HUB = web.AppKey("hub", aiohttp.ClientSession)
_TENANT_HEADER = "X-Twinpool-Tenant"
_OF_ONE_HOP = (hdrs.CONNECTION, hdrs.TRANSFER_ENCODING)


class _SessionField(msgspec.Struct):
    session_params: msgspec.Raw = msgspec.Raw(b"null")


def front_app(service: Service, setup: FrontSetup) -> web.Application:
    async def connect(app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            setup.hub_url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={hdrs.AUTHORIZATION: f"Bearer {setup.hub_key}"},
            timeout=aiohttp.ClientTimeout(),
        ) as app[_HUB]:
            yield

    app = service_app(service, setup.access)
    app.cleanup_ctx.append(connect)
    add_routes(app, Audience.TENANTS, STATELESS_ROUTES)
    add_routes(app, Audience.TENANTS, [web.get(path, _relay) for path in DATA_PATHS])
    add_routes(app, Audience.PUBLIC, [web.get(path, _relay) for path in PAGE_FILES])
    for audience, routes in HUB_ROUTES.items():
        for route in routes:
            assert isinstance(route, web.RouteDef)
            handler = _generate if route.handler is generate else _relay
            add_routes(app, audience, [web.route(route.method, route.path, handler)])
    return app


@web.middleware
async def as_relayed_tenant(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Takes the tenant from a header. The hub can trust it, as only fronts have the hub's key."""
    named = request.headers.get(_TENANT_HEADER, "{}")
    tenants.begin(msgspec.json.decode(named, type=tenants.Tenant))
    return await handler(request)


async def _generate(http: web.Request) -> web.StreamResponse:
    try:
        turn = msgspec.json.decode(await read_body(http), type=_SessionField)
    except (msgspec.DecodeError, UnicodeDecodeError):
        turn = _SessionField()  # The handler will say what is wrong with the body.
    return await (generate(http) if turn == _SessionField() else _relay(http))


async def _relay(http: web.Request) -> web.StreamResponse:
    # Some of the other routes need no key, so their bodies must not be inflated.
    body = await read_body(http) if http.method == "POST" else b""
    url = URL.build(path=http.rel_url.raw_path, encoded=True)
    headers = request_ids.headers() | {_TENANT_HEADER: encode(tenants.current()).decode()}
    if RANK_HEADER in http.headers:
        headers[RANK_HEADER] = http.headers[RANK_HEADER].encode("ascii", "replace").decode()
    try:
        answer = await http.app[_HUB].request(http.method, url, data=body or None, headers=headers)
    except aiohttp.ClientConnectionError:
        raise shutting_down() from None
    async with answer:
        kept = {name: value for name, value in answer.headers.items() if name not in _OF_ONE_HOP}
        response = web.StreamResponse(status=answer.status, headers=kept)
        try:
            await response.prepare(http)
            async for data in answer.content.iter_any():
                await response.write(data)
        except (aiohttp.ClientError, ConnectionError):
            if http.transport:  # A reply that was cut short must not look whole.
                http.transport.abort()
        return response
