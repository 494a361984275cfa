"""Sends one streamed request, and notes when each piece of its answer arrives."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from orchestrator.bench.workload import Item, fresh_prompt

LONGEST_REASON = 200


class Failure(Exception):
    """Why a request got no complete answer, as one printable line."""

    def __init__(self, reason: str) -> None:
        line = " ".join(reason[: 2 * LONGEST_REASON].split())[:LONGEST_REASON]
        super().__init__("".join(filter(str.isprintable, line)))


@dataclass
class Answer:
    input_tokens: int
    output_tokens: int
    times: list[float]  # of each piece of text, from the request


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


class _Models(msgspec.Struct):
    data: list[_Model]


_chunks = msgspec.json.Decoder(_Chunk)


@dataclass(frozen=True, kw_only=True)
class Client:
    session: aiohttp.ClientSession
    base: str  # up to and including `/v1`
    chat: bool
    ignore_eos: bool

    async def first_model(self) -> str:
        async with self._request("GET", "/models") as response:
            models = msgspec.json.decode(await response.read(), type=_Models).data
        if not models:
            raise Failure("the server lists no model; name one with --model")
        return models[0].id

    async def ask(self, model: str, item: Item) -> Answer:
        route = "/chat/completions" if self.chat else "/completions"
        body = self._body(model, item)
        sent = time.perf_counter()
        async with self._request("POST", route, body) as response:
            return await _read_stream(response, item, sent)

    def _body(self, model: str, item: Item) -> dict[str, Any]:
        prompt = fresh_prompt(item.input_tokens)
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

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, route: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self.session.request(
                method, self.base + route, json=body, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise Failure(f"HTTP {response.status}: {await _refusal(response)}")
                yield response
        except TimeoutError as error:
            raise Failure(f"no complete answer in {self.session.timeout.total:g} s") from error
        except aiohttp.ClientConnectorError as error:
            raise Failure(f"cannot connect: {error.strerror or error.os_error}") from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Failure(f"the connection broke ({type(error).__name__})") from error
        except msgspec.DecodeError as error:
            raise Failure(f"the answer is not in OpenAI's shape: {error}") from error


async def _read_stream(response: aiohttp.ClientResponse, item: Item, sent: float) -> Answer:
    times: list[float] = []
    usage, finished = None, False
    async for line in response.content:
        name, _, data = line.partition(b":")
        if name != b"data" or data.strip() in (b"", b"[DONE]"):
            continue
        now = time.perf_counter() - sent
        chunk = _chunks.decode(data)
        if chunk.error:
            raise Failure(f"error in the stream: {_message(chunk.error)}")
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            finished = finished or choice.finish_reason is not None
            if choice.has_text or (finished and not times):
                times.append(now)
    if not finished:
        raise Failure("the stream ended with no finish_reason")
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
