"""Workloads that any OpenAI-compatible server can take, through `twinpool bench`'s client."""

import asyncio
import random
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import aiohttp
import msgspec
import uvloop
from tokenizers import Tokenizer

from benchmarks.texts import excerpt
from engine_core.loading.model_files import fetch_model
from orchestrator.tools.bench.client import Answer, Client
from orchestrator.tools.workloads import Item
from tests.support.server import Server
from tests.support.tiny_models import REAL_MODEL

SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
# Cooler answers soon loop or copy the prompt, which would flatter whichever server speculates.
HOT = SAMPLED | {"temperature": 1.5}

Request = tuple[Item, dict[str, Any]]  # its size, and more fields for its body


@cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(fetch_model(REAL_MODEL, weights=False) / "tokenizer.json"))


def fresh_prompt(tokens: int) -> str:
    """Real text of this many of SmolLM2's tokens, from a new place, so that no cache has it."""
    ids: list[int] = []
    while len(ids) < tokens:
        ids += _tokenizer().encode(excerpt(random.getrandbits(32), 8 * tokens)).ids
    return _tokenizer().decode(ids[:tokens], skip_special_tokens=False)


def _with_prompt(item: Item, fields: dict[str, Any], chat: bool) -> Request:
    text = fresh_prompt(item.input_tokens)
    prompt = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    return item, prompt | fields


def ask_at_once(
    server: Server, requests: Iterable[Request], chat: bool = False
) -> tuple[list[Answer], float]:
    """The answers, and the seconds that they took together."""
    requests = [_with_prompt(item, fields, chat) for item, fields in requests]

    async def ask() -> tuple[list[Answer], float]:
        timeout, connector = aiohttp.ClientTimeout(total=900), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
            client = Client(session=session, base=f"{server.url}/v1", chat=chat, ignore_eos=True)
            model = await client.first_model()
            started = time.perf_counter()
            answers = await asyncio.gather(
                *(client.ask(model, item, **more) for item, more in requests)
            )
            return answers, time.perf_counter() - started

    return uvloop.run(ask())


def first_token_seconds(server: Server, prompt: int, fields: dict[str, Any] | None = None) -> float:
    (answer,), _ = ask_at_once(server, [(Item(0, prompt, 1), fields or {})])
    return answer.times[0]


def lone_rate(server: Server, prompt: int, output: int) -> float:
    return decode_rate(ask_at_once(server, [(Item(0, prompt, output), HOT)])[0])


def throughput(
    server: Server,
    streams: int,
    prompt: int,
    output: int,
    fields: dict[str, Any] | None = None,
    chat: bool = False,
) -> float:
    """Output tokens a second, with the prompts in the time."""
    request = Item(0, prompt, output), HOT | (fields or {})
    answers, seconds = ask_at_once(server, [request] * streams, chat)
    return sum(answer.output_tokens for answer in answers) / seconds


def chat(server: Server, content: Any, most_tokens: int, fields: dict[str, Any]) -> Answer:
    """A real turn, which ends when the model is done."""
    turn = {"messages": [{"role": "user", "content": content}], "ignore_eos": False}
    (answer,), _ = ask_at_once(server, [(Item(0, 0, most_tokens), turn | fields)], chat=True)
    return answer


def decode_rate(answers: list[Answer]) -> float:
    """Tokens a second after the first. They are counted from usage, as a chunk may hold several."""
    tokens = sum(answer.output_tokens - 1 for answer in answers)
    return tokens / sum(answer.times[-1] - answer.times[0] for answer in answers)


def post_seconds(server: Server, path: str, body: dict[str, Any] | None) -> float:
    """Until the last byte. The client's own JSON is not in the time."""

    async def post() -> float:
        data = body and msgspec.json.encode(body)
        async with aiohttp.ClientSession() as session:
            started = time.perf_counter()
            async with session.request(
                "POST" if body else "GET", server.url + path, data=data
            ) as reply:
                content = await reply.read()
            assert reply.status == 200, f"{path} answered {reply.status}: {content[:500]!r}"
            return time.perf_counter() - started

    return uvloop.run(post())
