"""Calls a router, and makes what it says safe to print."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import aiohttp
import msgspec
import uvloop

from orchestrator.tools.bench.client import Failure, api_base, bearer, request
from wire_protocol.errors import StartupError

T = TypeVar("T")

# This matches the controls that a terminal acts on, but for tab and newline, and bidi overrides.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    return _CONTROLS.sub("", text)


class RouterClient:
    def __init__(
        self, url: str, key: str | None, key_option: str = "--api-key", timeout: float = 10
    ) -> None:
        self.url = api_base(url).removesuffix("/v1")
        self._key_option = key_option
        self._headers = bearer(key, key_option)
        self._timeout = aiohttp.ClientTimeout(total=timeout)

    def call(self, path: str, kind: type[T], body: dict[str, Any] | None = None) -> T:
        async def decode(response: aiohttp.ClientResponse) -> T:
            try:
                return msgspec.json.decode(await response.read(), type=kind)
            except msgspec.DecodeError:
                raise Failure("its answer is not that of a Twinpool router") from None

        return self.read(path, decode, body)

    def read(
        self,
        path: str,
        reader: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        body: dict[str, Any] | None = None,
    ) -> T:
        """Sends a GET, or a POST if there is a body. Any failure is a one-line `StartupError`."""

        async def exchange() -> T:
            async with (
                aiohttp.ClientSession(headers=self._headers, timeout=self._timeout) as session,
                request(session, "GET" if body is None else "POST", self.url + path, body) as reply,
            ):
                return await reader(reply)

        try:
            return uvloop.run(exchange())
        except Failure as failure:
            raise StartupError(f"{self.url}: {self._with_remedy(str(failure))}") from failure

    def _with_remedy(self, problem: str) -> str:
        if problem.startswith("HTTP 401"):
            return f"{problem} Give it with {self._key_option}."
        if problem.startswith("cannot connect"):
            return f"{problem}. Is a router running there? Name another with --url."
        return problem
