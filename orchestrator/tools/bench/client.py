"""Sends one streamed request, and notes when each piece of its answer arrives."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from orchestrator.tools.bench.workload import prompt_for
from orchestrator.tools.workloads import Item
from wire_protocol.errors import StartupError

MAX_REASON_CHARS = 200


class Failure(Exception):
    """Why a request got no complete answer, as one printable line."""

    def __init__(self, reason: str) -> None:
        line = " ".join(reason[: 2 * MAX_REASON_CHARS].split())[:MAX_REASON_CHARS]
        super().__init__("".join(filter(str.isprintable, line)))


@dataclass
class Answer:
    input_tokens: int
    output_tokens: int
    times: list[float]  # Each piece of text came this many seconds after the request.


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        return bool(self.text or (self.delta and any(msgspec.structs.astuple(self.delta))))


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class Models(msgspec.Struct):
    data: list[_Model]


_chunks = msgspec.json.Decoder(_Chunk)


@dataclass(frozen=True, kw_only=True)
class Client:
    session: aiohttp.ClientSession
    base: str  # This URL ends with `/v1`.
    chat: bool
    ignore_eos: bool

    async def first_model(self) -> str:
        async with request(self.session, "GET", self.base + "/models") as response:
            models = msgspec.json.decode(await response.read(), type=Models).data
        if not models:
            raise Failure("the server lists no model; name one with --model")
        return models[0].id

    async def ask(self, model: str, item: Item, **fields: Any) -> Answer:
        """`fields` are added to the body, in place of any that it has."""
        route = "/chat/completions" if self.chat else "/completions"
        body = self._body(model, item) | fields
        sent = time.perf_counter()
        async with request(self.session, "POST", self.base + route, body) as response:
            return await _read_stream(response, item, sent)

    def _body(self, model: str, item: Item) -> dict[str, Any]:
        prompt = prompt_for(item)
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": item.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        if self.ignore_eos:
            body["ignore_eos"] = True
        return body


def api_base(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.username is not None or parts.query or parts.fragment:
        raise StartupError("Bad value for URL. Give one such as http://127.0.0.1:8000.")
    return url.rstrip("/").removesuffix("/v1") + "/v1"


def bearer(key: str | None, option: str) -> dict[str, str]:
    key = key and key.strip().partition("\n")[0].strip()  # The variable may list several keys.
    if key and not key.isprintable():
        raise StartupError(f"Bad value for {option}. It holds a control character.")
    return {"Authorization": f"Bearer {key}"} if key else {}


@contextlib.asynccontextmanager
async def request(
    session: aiohttp.ClientSession, method: str, url: str, body: dict[str, Any] | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with session.request(method, url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                raise Failure(f"HTTP {response.status}: {await _refusal(response)}")
            yield response
    except TimeoutError as error:
        raise Failure(f"no complete answer in {session.timeout.total:g} s") from error
    except aiohttp.ClientConnectorError as error:
        raise Failure(f"cannot connect: {error.strerror or error.os_error}") from error
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        raise Failure(f"the connection broke ({type(error).__name__})") from error
    except msgspec.DecodeError as error:
        raise Failure(f"the answer is not in OpenAI's shape: {error}") from error


async def read_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[_Chunk]:
    """Yields a stream's chunks, and fails if it ends with no finish_reason."""
    finished = False
    async for line in response.content:
        name, _, data = line.partition(b":")
        if name != b"data" or data.strip() in (b"", b"[DONE]"):
            continue
        chunk = _chunks.decode(data)
        if chunk.error:
            raise Failure(f"error in the stream: {_message(chunk.error)}")
        finished = finished or any(c.finish_reason is not None for c in chunk.choices or ())
        yield chunk
    if not finished:
        raise Failure("the stream ended with no finish_reason")


async def _read_stream(response: aiohttp.ClientResponse, item: Item, sent: float) -> Answer:
    times: list[float] = []
    usage = None
    async for chunk in read_chunks(response):
        now = time.perf_counter() - sent
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            if choice.has_text or (choice.finish_reason is not None and not times):
                times.append(now)
    if usage is None:
        return Answer(item.input_tokens, len(times), times)
    return Answer(usage.prompt_tokens, usage.completion_tokens, times)


async def _refusal(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    try:
        return _message(msgspec.json.decode(text))
    except msgspec.DecodeError:
        return text or str(response.reason)


def _message(error: Any) -> str:
    if isinstance(error, dict):
        for key in ("error", "message", "detail"):
            if key in error:
                return _message(error[key])
    return str(error)
