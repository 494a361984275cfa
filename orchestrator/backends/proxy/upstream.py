"""Makes HTTP calls to another engine's workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from orchestrator.api.http.responses import encode
from orchestrator.backends.proxy.worker import HttpWorker
from orchestrator.observability import request_ids
from wire_protocol.errors import RequestError

Json = dict[str, Any]
Receive = Callable[[Any], Awaitable[None]]

_FORWARDED_HEADERS = ("traceparent", "tracestate", "X-Correlation-Id")


class Refused(RequestError):
    """A worker's own error, which the client gets as it was written."""

    def __init__(self, worker: HttpWorker, body: Any, status: Any) -> None:
        status = status if isinstance(status, int) and 400 <= status < 600 else 502
        # This message is logged, so it leaves out the worker's, which may quote the prompt.
        super().__init__(f"{worker.listed.id} answered with an error", status=status)
        self.body = body

    @property
    def reason(self) -> tuple[str, str | None]:
        """The worker's message, and the field that it blames."""
        error = self.body.get("error", self.body) if isinstance(self.body, dict) else self.body
        if not isinstance(error, dict):
            return str(error), None
        field = error.get("param")
        return str(error.get("message") or self.message), field if isinstance(field, str) else None


class Unreachable(RequestError):
    def __init__(self, worker: HttpWorker) -> None:
        super().__init__(f"the connection to {worker.listed.id} was lost", status=502)


@contextlib.asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    """Yields a task group whose first failure is raised as itself, and not in a group."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class Upstream:
    """Cancelling a call closes its connection, which is what makes an engine abort."""

    def __init__(
        self, session: aiohttp.ClientSession, path: str, headers: Mapping[str, str]
    ) -> None:
        self.path = path
        self._session = session
        self._headers = {"Content-Type": "application/json", **headers}

    @classmethod
    def of(cls, session: aiohttp.ClientSession, http: web.Request) -> "Upstream":
        """Calls the same path as a client's request, with its id and its tracing headers."""
        given = {name: http.headers.get(name) for name in _FORWARDED_HEADERS}
        headers = {name: value for name, value in given.items() if value and value.isascii()}
        return cls(session, http.path, headers | {request_ids.HEADER: request_ids.log_name()})

    @property
    def request_id(self) -> str:
        return self._headers[request_ids.HEADER]

    def at(self, path: str) -> "Upstream":
        return Upstream(self._session, path, self._headers)

    def with_headers(self, headers: Mapping[str, str]) -> "Upstream":
        return Upstream(self._session, self.path, {**self._headers, **headers})

    async def fetch(self, worker: HttpWorker, body: Json) -> Any:
        """Returns the answer to a request that does not stream."""
        async with self._post(worker, body) as response:
            return _checked(worker, await response.read())

    async def relay(self, worker: HttpWorker, body: Json, receive: Receive) -> None:
        """Hands `receive` each event of a stream, or else the one answer."""
        if not body.get("stream"):
            return await receive(await self.fetch(worker, body))
        async with self._post(worker, body) as response:
            partial = bytearray()
            async for chunk in response.content.iter_any():
                partial += chunk
                if b"\n" not in chunk:
                    continue
                *lines, partial = partial.split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if data == b"[DONE]":
                        await response.content.read()  # This lets the connection be used again.
                        return None
                    await receive(_checked(worker, data))
        raise RequestError(f"{worker.listed.id} cut its stream short", status=502)

    async def send(self, worker: HttpWorker, body: Json) -> None:
        """Posts to a route whose answer need not be JSON."""
        async with self._post(worker, body):
            pass

    @contextlib.asynccontextmanager
    async def _post(self, worker: HttpWorker, body: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        url, wait = worker.listed.url + self.path, asyncio.timeout(None)
        try:
            async with wait:
                worker.calls.add(wait)
                async with self._session.post(
                    url, data=encode(body), headers=self._headers, allow_redirects=False
                ) as response:
                    if response.status != 200:
                        raise _refusal(worker, response.status, await response.read())
                    yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                worker.set_down()
            raise Unreachable(worker) from error
        finally:
            worker.calls.discard(wait)


def _refusal(worker: HttpWorker, status: int, data: bytes) -> RequestError:
    if status in (401, 403):
        return RequestError(f"{worker.listed.id} refuses the router's --worker-key", status=502)
    try:
        return Refused(worker, msgspec.json.decode(data), status)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Refused(worker, {"error": {"message": data[:1000].decode(errors="replace")}}, status)


def _checked(worker: HttpWorker, data: bytes | bytearray) -> Any:
    """Decodes an answer, and raises any error in it, which a stream's status could not show."""
    try:
        answer = msgspec.json.decode(data, type=Json | list[Json])
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise RequestError(f"{worker.listed.id} did not answer in JSON", status=502) from None
    if isinstance(answer, dict) and (error := answer.get("error")):
        raise Refused(worker, answer, error.get("code") if isinstance(error, dict) else None)
    return answer
