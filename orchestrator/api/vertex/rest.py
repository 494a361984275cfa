"""`POST /{v1,v1beta1}/…:computeTokens` and `…:countTokens`."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from orchestrator.api.core.fields import Fields
from orchestrator.api.core.statuses import status_name
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_object
from orchestrator.api.http.responses import encode, json_response
from orchestrator.api.vertex.request import Passage, read_passages
from orchestrator.api.vertex.tokens import count_tokens, slices, tokenized
from wire_protocol.errors import RequestError

routes = web.RouteTableDef()

_PREFIX = "/{version:v1|v1beta1}/{endpoint:.+}"


def owns(path: str) -> bool:
    return path.startswith("/v1beta1/") or path.endswith((":computeTokens", ":countTokens"))


def error_response(error: RequestError) -> web.Response:
    """Returns the error in Google's shape."""
    body = {"code": error.status, "message": error.message, "status": status_name(error)}
    return json_response({"error": body}, error.status)


@routes.post(_PREFIX + ":countTokens")
async def count(http: web.Request) -> web.Response:
    passages = await _read(http, counting=True)
    return json_response(await count_tokens(http.app[SERVICE].tokenizer, passages))


@routes.post(_PREFIX + ":computeTokens")
async def compute(http: web.Request) -> web.StreamResponse:
    """The reply is several times the size of the request, so it is sent as it is made."""
    tokenizer = http.app[SERVICE].tokenizer
    passages = await _read(http, counting=False)
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(http)

    async def write_list(ids: list[int], spell: Callable[[int], bytes | str]) -> None:
        comma = b""
        async for some in slices(ids):
            await response.write(comma + encode(list(map(spell, some)))[1:-1])
            comma = b","

    await response.write(b'{"tokensInfo":[')
    comma = b""
    async for passage, ids in tokenized(tokenizer, passages):
        role = b'"role":%b,' % encode(passage.role) if passage.role else b""
        await response.write(comma + b"{" + role + b'"tokens":[')
        await write_list(ids, tokenizer.token_bytes)  # which msgspec writes as base64
        await response.write(b'],"tokenIds":[')
        await write_list(ids, str)  # as JSON for protobuf has 64-bit integers
        await response.write(b"]}")
        comma = b","
    await response.write_eof(b"]}")
    return response


async def _read(http: web.Request, counting: bool) -> list[Passage]:
    body = Fields(await read_object(http) | {"endpoint": http.match_info["endpoint"]})
    return await asyncio.to_thread(read_passages, body, http.app[SERVICE], counting)
