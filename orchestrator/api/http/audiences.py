"""Records who may call each HTTP route. A route with no audience needs the admin key."""

import enum
from collections.abc import Iterable

from aiohttp import web


class Audience(enum.Enum):
    PUBLIC = enum.auto()
    TENANTS = enum.auto()
    ADMIN = enum.auto()


_AUDIENCES = web.AppKey[dict[tuple[object, object], Audience]]("audiences")


def add_routes(
    app: web.Application, audience: Audience, routes: Iterable[web.AbstractRouteDef]
) -> None:
    audiences = app.setdefault(_AUDIENCES, {})
    for route in app.add_routes(routes):
        audiences[route.resource, route.handler] = audience  # HEAD shares both with its GET.


def audience_of(http: web.Request) -> Audience:
    if http.match_info.http_exception:  # A tenant is told of its 404 or 405.
        return Audience.TENANTS
    route = http.match_info.route
    return http.app.get(_AUDIENCES, {}).get((route.resource, route.handler), Audience.ADMIN)
