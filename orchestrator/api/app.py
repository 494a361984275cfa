"""The HTTP application: its routes, and the one place where errors become responses."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from orchestrator.api import operations, tokenization
from orchestrator.api.access import Access
from orchestrator.api.generate import handler as generate
from orchestrator.api.http import SERVICE, error_response
from orchestrator.api.openai import chat, completions, models
from orchestrator.api.reply import WRITES, write_all
from orchestrator.api.service import Service
from orchestrator.api.vertex import rest as vertex
from orchestrator.observability import request_ids
from orchestrator.per_turn import PerTurn
from wire_protocol import limits
from wire_protocol.errors import RequestError

logger = logging.getLogger(__name__)

# Any process can answer these, given a way to submit requests. The others may need the one state.
STATELESS_ROUTES = [*chat.routes, *completions.routes, *tokenization.routes, *vertex.routes]
STATEFUL_ROUTES = [*generate.routes, *models.routes, *operations.routes]


def build_app(
    service: Service, *, api_key: str | None, admin_key: str | None, loopback_only: bool
) -> web.Application:
    """Run it with `handler_cancellation=True`, or a client that leaves keeps its workers busy."""
    app = service_app(service, Access(api_key, admin_key, loopback_only))
    app.add_routes([*STATELESS_ROUTES, *STATEFUL_ROUTES])
    return app


def service_app(service: Service, access: Access) -> web.Application:
    """One with all that the dialects' handlers need, and no routes yet."""
    app = guarded_app(access)
    app[SERVICE], app[WRITES] = service, PerTurn(write_all)
    return app


def guarded_app(access: Access) -> web.Application:
    """One with no routes yet."""
    return web.Application(middlewares=[_gate(access)], client_max_size=limits.MAX_BODY_BYTES)


def _gate(access: Access) -> Middleware:
    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        respond = vertex.error_response if vertex.owns(request.path) else error_response
        try:
            access.check(request)
            return await handler(request)
        except RequestError as error:
            return respond(error)
        except RecursionError:  # From parsing the body, or from any later walk over it.
            return respond(RequestError("The body is nested too deeply."))
        except web.HTTPClientError as error:
            problem = f"{error.reason}: {request.method} {request.path[:200]!a}"
            response = respond(RequestError(problem, status=error.status))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response
        except (web.HTTPException, ConnectionError):
            raise
        except Exception:
            logger.exception("request %s failed", request_ids.log_name())
            return respond(RequestError("The server failed. See its log.", status=500))

    return gate
