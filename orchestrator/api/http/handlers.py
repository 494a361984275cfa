"""What every HTTP handler needs: the service, the body, and replies and errors as JSON."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from aiohttp import web

from orchestrator.api.core.fields import Fields, parse_object
from orchestrator.api.core.service import Service
from orchestrator.api.core.validation import invalid
from orchestrator.api.http.body import read_body
from orchestrator.per_turn import next_stage
from wire_protocol.errors import RequestError
from wire_protocol.request import BOOTSTRAP_FIELDS

SERVICE = web.AppKey("service", Service)

# SGLang's routers and clients add these to every request. Only this router chooses a room.
SGLANG_HARMLESS = ("log_metrics", "no_logs", *BOOTSTRAP_FIELDS)
SGLANG_NEUTRAL: dict[str, Any] = dict.fromkeys(
    ("background", "return_bytes", "return_entropy", "return_routed_experts"), False
)

RANK_HEADER = "X-Data-Parallel-Rank"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

encode = msgspec.json.Encoder().encode


async def read_object(http: web.Request) -> dict[str, Any]:
    """Whatever the content type says, since a plain `curl -d` calls JSON a form."""
    body = await read_body(http)
    await next_stage()
    return parse_object(body)


async def read_fields(http: web.Request) -> Fields:
    return Fields(await read_object(http))


def take_rank(body: Fields, http: web.Request, spelling: dict[str, str]) -> int | None:
    """The decode rank that the body or the header pins."""
    key = spelling["data_parallel_rank"] = body.spelling("data_parallel_rank", "routed_dp_rank")
    rank: int | None = body.take(key, int)
    if (header := http.headers.get(RANK_HEADER)) is None:
        return rank
    try:
        header_rank = int(header)
    except ValueError:
        raise invalid(RANK_HEADER, "must be an integer") from None
    if rank is None:
        spelling["data_parallel_rank"] = RANK_HEADER
    elif rank != header_rank:
        raise invalid(key, f"disagrees with the {RANK_HEADER} header")
    return header_rank


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def respelled(error: RequestError, spelling: Mapping[str, str]) -> RequestError:
    """The error with its field named as the client wrote it."""
    field = (error.field or "").removeprefix("sampling_params.")
    if field not in spelling:
        return error
    name, message = spelling[field], error.message
    if message.startswith(f"{field} "):
        return RequestError(name + message.removeprefix(field), name, error.status)
    return RequestError(f"{name}: {message}", name, error.status)


@contextmanager
def spelled_as(spelling: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise respelled(error, spelling) from None


def error_body(error: RequestError) -> dict[str, Any]:
    """OpenAI's shape."""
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
