"""Builds JSON responses. Errors take OpenAI's shape, unless their dialect has its own."""

from typing import Any

import msgspec
from aiohttp import web

from wire_protocol.errors import RequestError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

encode = msgspec.json.Encoder().encode


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code = None
    if error.status == 401:
        code = "invalid_api_key"
    elif error.status == 404 and error.field == "model":
        code = "model_not_found"
    elif "maximum context length" in error.message:
        code = "context_length_exceeded"
    return {
        "error": {
            "message": error.message,
            "type": _ERROR_TYPES.get(error.status, kind),
            "param": error.field,
            "code": code,
        }
    }


def error_response(error: RequestError) -> web.Response:
    response = json_response(error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    elif error.status == 408:
        response.force_close()
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
