"""Reads a request's body, within bounds on its time, its size and the memory of all bodies."""

import asyncio
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import hdrs, web

from orchestrator import tenants
from orchestrator.api.core.fields import Fields, parse_object
from wire_protocol.config import limits
from wire_protocol.errors import RequestError

_SMALL_BYTES = 256 << 10  # A connection buffers this much anyway, so such a body is never refused.
_BODY: Any = getattr(web, "RequestKey", str)("body")  # Older aiohttp takes only strings.

_arriving: Counter[str] = Counter()  # the bytes of unfinished bodies, by tenant
_inflater = ThreadPoolExecutor(1, "inflate")


async def read_object(http: web.Request) -> dict[str, Any]:
    """Parses the body as JSON whatever its content type, since `curl -d` calls JSON a form."""
    return parse_object(await read_body(http))


async def read_fields(http: web.Request) -> Fields:
    return Fields(await read_object(http))


async def read_body(http: web.Request) -> bytes:
    """Returns the inflated body. aiohttp would inflate on the loop, before the key is checked."""
    body: bytes | None = http.get(_BODY)
    if body is None:
        _check_size(http.content_length or 0)
        try:
            body = http.content.read_nowait() if http.content.is_eof() else await _receive(http)
        except web.RequestPayloadError:
            raise RequestError("The body is not valid HTTP.") from None
        _check_size(len(body))
        if encoding := http.headers.get(hdrs.CONTENT_ENCODING):
            loop = asyncio.get_running_loop()
            body = await loop.run_in_executor(_inflater, _inflate, body, encoding.lower())
        http[_BODY] = body
    return body


async def _receive(http: web.Request) -> bytes:
    tenant, loop = tenants.current(), asyncio.get_running_loop()
    chunks: list[bytes] = []
    size, due = 0, loop.time() + limits.REQUEST_SILENCE_SECONDS
    try:
        async with asyncio.timeout_at(due) as timeout:
            async for chunk in http.content.iter_any():
                chunks.append(chunk)
                size += len(chunk)
                _arriving[tenant.name] += len(chunk)
                _check_size(size)
                if size > _SMALL_BYTES:
                    _check_room(tenant)
                # deadline = min(deadline + bytes / least rate, now + longest silence), so that a
                # trickle cannot hold memory for ever.
                earned = due + len(chunk) / limits.LEAST_BODY_BYTES_PER_SECOND
                due = min(earned, loop.time() + limits.REQUEST_SILENCE_SECONDS)
                timeout.reschedule(due)
        return b"".join(chunks)
    except TimeoutError:
        problem = f"The body came too slowly, and was given up after {size} bytes."
        raise RequestError(problem, status=408) from None
    finally:
        _arriving[tenant.name] -= size
        chunks.clear()  # An error's traceback would keep them.


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise RequestError(f"The body is larger than {limits.MAX_BODY_BYTES} bytes.", status=413)


def _check_room(tenant: tenants.Tenant) -> None:
    most = limits.MAX_ARRIVING_BYTES
    if tenants.is_over(most, _arriving.total(), lambda: _arriving[tenant.name], tenant.among):
        raise RequestError(f"{most} bytes of request bodies are arriving already.", status=429)


def _inflate(data: bytes, encoding: str) -> bytes:
    if encoding == "identity" or not data:
        return data
    if encoding not in ("gzip", "deflate"):
        problem = f"Content-Encoding must be gzip or deflate, not {encoding[:40]!a}."
        raise RequestError(problem, status=415)
    # Some clients leave zlib's header off `deflate`. Adding 32 takes either that or gzip's.
    is_bare = encoding == "deflate" and data[0] & 0xF != zlib.DEFLATED
    stream = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else zlib.MAX_WBITS + 32)
    mismatch = "The body does not match its Content-Encoding."
    try:
        body = stream.decompress(data, limits.MAX_BODY_BYTES + 1)
    except zlib.error:
        raise RequestError(mismatch) from None
    _check_size(len(body))
    if not stream.eof or stream.unused_data:
        raise RequestError(mismatch)
    return body
