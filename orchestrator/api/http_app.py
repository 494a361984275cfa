"""The HTTP application: its routes, and the one place where errors become responses."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from orchestrator.api.core.service import Service
from orchestrator.api.http import admin, cors
from orchestrator.api.http.access import Access
from orchestrator.api.http.app_keys import POOLS, SERVICE
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.connections import HANDLER_ARGS
from orchestrator.api.http.reply import WRITES, write_all
from orchestrator.api.http.responses import error_response
from orchestrator.api.openai import chat, completions, models, tokenization
from orchestrator.api.sglang import handler as sglang
from orchestrator.api.vertex import rest as vertex
from orchestrator.observability import request_ids
from orchestrator.per_turn import PerTurn
from wire_protocol.errors import RequestError

logger = logging.getLogger(__name__)

# A front process answers the stateless routes itself, and relays the others to the hub.
STATELESS_ROUTES = [*chat.routes, *completions.routes, *tokenization.routes, *vertex.routes]
STATEFUL_ROUTES = [*sglang.routes, *models.routes, *admin.routes]
HUB_ROUTES = {
    Audience.PUBLIC: [*admin.probes],
    Audience.TENANTS: STATEFUL_ROUTES,
    Audience.ADMIN: [*admin.admin_routes],
}

# Each dialect whose errors are not in OpenAI's shape has a test for its paths, and its response.
ERROR_SHAPES = [(vertex.owns, vertex.error_response)]


def build_app(service: Service, access: Access) -> web.Application:
    """Returns the whole app. Without `handler_cancellation`, a lost client's request runs on."""
    app = service_app(service, access)
    add_routes(app, Audience.TENANTS, STATELESS_ROUTES)
    for audience, routes in HUB_ROUTES.items():
        add_routes(app, audience, routes)
    return app


def service_app(service: Service, access: Access) -> web.Application:
    """Returns an app with all that the dialects' handlers need, and no routes yet."""
    app = guarded_app(access)
    app[POOLS] = service.pools
    app[SERVICE], app[WRITES] = service, PerTurn(write_all)
    return app


def guarded_app(access: Access) -> web.Application:
    """Returns an app that checks keys and turns errors into responses, with no routes yet."""
    app = web.Application(middlewares=[_gate(access)], handler_args=HANDLER_ARGS)
    if access.allowed_origins:
        cors.allow_origins(app, access.allowed_origins)
    return app


def _refuse(request: web.Request, error: RequestError) -> web.Response:
    respond = next((shape for owns, shape in ERROR_SHAPES if owns(request.path)), error_response)
    return respond(error)


def _gate(access: Access) -> Middleware:
    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.admit(request)
            return await handler(request)
        except RequestError as error:
            return _refuse(request, error)
        except RecursionError:  # Parsing the body raises this, as can any later walk over it.
            return _refuse(request, RequestError("The body is nested too deeply."))
        except web.HTTPClientError as error:
            problem = f"{error.reason}: {request.method} {request.path[:200]!a}"
            response = _refuse(request, RequestError(problem, status=error.status))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response
        except (web.HTTPException, ConnectionError):
            raise
        except Exception:
            logger.exception("request %s failed", request_ids.log_name())
            return _refuse(request, RequestError("The server failed. See its log.", status=500))

    return gate
