"""One HTTP call to a worker."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import aiohttp
import msgspec

from orchestrator.api.http.responses import encode
from orchestrator.backends.proxy.fleet import Worker
from wire_protocol.errors import RequestError

Json = dict[str, Any]
Receive = Callable[[Any], Awaitable[None]]


class Refused(RequestError):
    """A worker's own error, which the client gets as it was written."""

    def __init__(self, worker: Worker, body: Any, status: Any) -> None:
        status = status if isinstance(status, int) and 400 <= status < 600 else 502
        # This message is logged, so it leaves out the worker's, which may quote the prompt.
        super().__init__(f"{worker.listed.id} answered with an error", status=status)
        self.body = body


class Unreachable(RequestError):
    def __init__(self, worker: Worker) -> None:
        super().__init__(f"the connection to {worker.listed.id} was lost", status=502)


@contextlib.asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    """Tasks whose first failure cancels the others, and is raised as itself."""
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

    def with_headers(self, headers: Mapping[str, str]) -> "Upstream":
        return Upstream(self._session, self.path, {**self._headers, **headers})

    async def fetch(self, worker: Worker, body: Json) -> Any:
        """The answer to a request that does not stream."""
        async with self._post(worker, body) as response:
            return _checked(worker, await response.read())

    async def relay(self, worker: Worker, body: Json, receive: Receive) -> None:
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
                        return None
                    await receive(_checked(worker, data))
        raise RequestError(f"{worker.listed.id} cut its stream short", status=502)

    async def send(self, worker: Worker, body: Json) -> None:
        """For a route whose answer need not be JSON."""
        async with self._post(worker, body):
            pass

    @contextlib.asynccontextmanager
    async def _post(self, worker: Worker, body: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        url, wait = worker.listed.url + self.path, asyncio.timeout(None)
        try:
            async with wait:
                worker.waits.add(wait)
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
            worker.waits.discard(wait)


def _refusal(worker: Worker, status: int, data: bytes) -> RequestError:
    if status in (401, 403):
        return RequestError(f"{worker.listed.id} refuses the router's --worker-key", status=502)
    try:
        return Refused(worker, msgspec.json.decode(data), status)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Refused(worker, {"error": {"message": data[:1000].decode(errors="replace")}}, status)


def _checked(worker: Worker, data: bytes | bytearray) -> Any:
    """Once a stream has begun, its status can no longer tell of an error."""
    try:
        answer = msgspec.json.decode(data, type=Json | list[Json])
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise RequestError(f"{worker.listed.id} did not answer in JSON", status=502) from None
    if isinstance(answer, dict) and (error := answer.get("error")):
        raise Refused(worker, answer, error.get("code") if isinstance(error, dict) else None)
    return answer
