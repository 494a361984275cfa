"""What the router costs, beside `smg`: `python -m benchmarks.router [ROUTERS]`.

Both run as their real commands over stub workers. Ours places requests on a prefill rank and a
decode rank as it does by default, over encrypted sockets, while `smg` has one engine on a Unix
socket. The text of every stream is checked. The clients and the stubs share this process.
"""

import asyncio
import contextlib
import itertools
import json
import random
import re
import socket
import statistics
import sys
import time
from types import SimpleNamespace

import aiohttp
import grpc
import msgspec
from aiohttp import web

from benchmarks.stub_workers import SECRET, Words, stub_engine, stub_ranks
from benchmarks.texts import excerpt
from engine_core.loading.model_files import fetch_model
from orchestrator.api.daisi.protocol import SCHEMA
from orchestrator.api.engine_wire.link import handshake_address
from orchestrator.api.http.listener import allow_many_connections
from orchestrator.api.http.reply import DONE
from orchestrator.api.http.site import serving
from tests.support.frontend import smg, smg_worker_url, socket_folder
from tests.support.loops import background_loop, blocking, run_threadsafe
from tests.support.server import run_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP_SECONDS = 0.02
STREAMS = 128
PROMPT_CHARS = 500  # of prose, Markdown and code in turn, which make about 130 tokens
SHORT_TOKENS, SHORT_REQUESTS = 2, 12  # for each stream, in turn
LONG_TOKENS = 100
ROUNDS = 3
MANY_STREAMS, MANY_TOKENS = 2000, 300
LONE_REQUESTS = 60
POISSON_RATE, POISSON_REQUESTS, POISSON_TOKENS = 200, 1000, 16  # The rate is for each second.
DIALECTS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "generate": "/generate",
}


class Clients:
    """Streams from one server."""

    def __init__(self, server, model, words):
        self.open = self.most_open = 0
        self._server = server
        self._model = model
        self.words = words
        self._seeds = itertools.count(1)
        self._channel = None
        self._inferences = []

    async def __aenter__(self):
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        if address := re.search(r"gRPC at (\S+)", self._server.output):
            self._channel = grpc.aio.insecure_channel(address[1], [("grpc.enable_http_proxy", 0)])
        return self

    async def __aexit__(self, *_):
        await self._session.close()
        if self._channel:
            await self._channel.close()

    async def stream(self, dialect, tokens):
        """Returns the seconds to the first token, and a function that checks the whole text."""
        seed = next(self._seeds)
        if dialect == "daisi":
            return None, await self._send(seed, tokens)
        body = json.dumps(self._body(dialect, seed, tokens))
        url, headers = self._server.url + DIALECTS[dialect], {"Content-Type": "application/json"}
        started = time.perf_counter()
        async with self._session.post(url, data=body, headers=headers) as response:
            first = await response.content.readany()
            ttft = time.perf_counter() - started
            self.open += 1
            self.most_open = max(self.most_open, self.open)
            events = first + await response.content.read()
            self.open -= 1
        return ttft, lambda: _text_of(dialect, events) == self.words.text(seed, tokens)

    async def cpu_micros(self, dialect, requests, tokens):
        """Of each request, for each of the server's processes."""

        async def in_turn():
            return [await self.stream(dialect, tokens) for _ in range(requests)]

        if dialect == "daisi":
            self._inferences = [await self._new_inference() for _ in range(STREAMS * requests)]
        family = self._server.family()
        before = [cpu_seconds(process) for process in family]
        results = await asyncio.gather(*(in_turn() for _ in range(STREAMS)))
        after = [cpu_seconds(process) for process in family]
        assert all(is_right() for stream in results for _, is_right in stream), "a wrong text"
        return [(b - a) * 1e6 / (STREAMS * requests) for a, b in zip(before, after, strict=True)]

    async def costs(self, dialect):
        """Two lengths of answer tell a token's cost from a request's."""
        short = await self.cpu_micros(dialect, SHORT_REQUESTS, SHORT_TOKENS)
        long = await self.cpu_micros(dialect, 1, LONG_TOKENS)
        figures = {}
        for prefix, part in (("", slice(None)), ("hub_", slice(1))):
            token = (sum(long[part]) - sum(short[part])) / (LONG_TOKENS - SHORT_TOKENS)
            request = sum(short[part]) - SHORT_TOKENS * token
            if not prefix or len(short) > 1:
                figures |= {f"{prefix}token_us": token, f"{prefix}request_us": request}
        return figures

    async def lone_ttft_ms(self):
        ttfts = []
        for _ in range(LONE_REQUESTS):
            ttft, _ = await self.stream("chat", SHORT_TOKENS)
            ttfts.append(ttft * 1e3)
            await asyncio.sleep(STEP_SECONDS / 4)
        return statistics.median(ttfts)

    async def poisson(self, rate=POISSON_RATE, requests=POISSON_REQUESTS):
        """Chats that arrive independently, as users' do. The CPU includes that of their tokens."""
        family, rng, streams = self._server.family(), random.Random(0), []
        before, due = sum(map(cpu_seconds, family)), time.monotonic()
        for _ in range(requests):
            due += rng.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
            streams.append(asyncio.create_task(self.stream("chat", POISSON_TOKENS)))
        results = await asyncio.gather(*streams)
        spent = sum(map(cpu_seconds, family)) - before
        assert all(is_right() for _, is_right in results), "a wrong text"
        ttft_ms = statistics.median(ttft for ttft, _ in results) * 1e3
        return {"request_us": spent * 1e6 / requests, "ttft_ms": ttft_ms}

    async def many_streams(self):
        self.most_open, started = 0, time.perf_counter()
        streams = (self.stream("chat", MANY_TOKENS) for _ in range(MANY_STREAMS))
        results = await asyncio.gather(*streams, return_exceptions=True)
        seconds = time.perf_counter() - started
        whole = sum(isinstance(result, tuple) and result[1]() for result in results)
        return {
            "open": self.most_open,
            "dropped": MANY_STREAMS - whole,
            "tokens_per_second": whole * MANY_TOKENS / seconds,
        }

    def _daisi(self, path, message, streams=False, **fields):
        kind = self._channel.unary_stream if streams else self._channel.unary_unary
        call = kind(
            f"/daisi.protos.v1.{path}", None, SCHEMA.message(f"{message}Response").FromString
        )
        return call(SCHEMA.message(f"{message}Request")(**fields).SerializeToString())

    async def _new_inference(self):
        session = await self._daisi("SessionsProto/Create", "CreateSession")
        made = await self._daisi("InferencesProto/Create", "CreateInference", SessionId=session.Id)
        return {"SessionId": session.Id, "InferenceId": made.InferenceId}

    async def _send(self, seed, tokens):
        fields = self._inferences.pop() | {"Text": excerpt(seed, PROMPT_CHARS), "Seed": seed}
        call = self._daisi(
            "InferencesProto/Send", "SendInference", True, MaxTokens=tokens, **fields
        )
        text = "".join([message.Content async for message in call])
        return lambda: text == self.words.text(seed, tokens)

    def _body(self, dialect, seed, tokens):
        prompt = excerpt(seed, PROMPT_CHARS)
        body = {"model": self._model, "stream": True}
        if dialect == "generate":
            sampling = {"max_new_tokens": tokens, "sampling_seed": seed}
            return body | {"text": prompt, "sampling_params": sampling}
        body |= {"max_tokens": tokens, "seed": seed}
        if dialect == "chat":
            return body | {"messages": [{"role": "user", "content": prompt}]}
        return body | {"prompt": prompt}


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def _text_of(dialect, stream):
    *events, done = stream.strip().split(b"\n\n")
    if done != b"data: [DONE]":
        return None
    if dialect == "generate":
        return msgspec.json.decode(events[-1].removeprefix(b"data: "))["text"]
    chunks = (msgspec.json.decode(event.removeprefix(b"data: ")) for event in events)
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    if dialect == "chat":
        return "".join(choice["delta"].get("content") or "" for choice in choices)
    return "".join(choice["text"] for choice in choices)


@contextlib.contextmanager
def routed(ranks, *options):
    """`twinpool route` before stub ranks, with the limit on open files that shells usually set."""
    prefill, decode = ranks
    options = "--prefill", prefill.url, "--decode", decode.url, *options
    env, wrapper = {"TWINPOOL_CLUSTER_SECRET": SECRET}, ("prlimit", "--nofile=1024:")
    with run_command("route", *options, env=env, wrapper=wrapper) as server:
        server.wait_for_output("Ready at ")
        yield server


@contextlib.contextmanager
def servers(loop, routers):
    """Yields the clients of each server."""
    folder = fetch_model(MODEL, weights=False)
    model, words = str(folder), Words(folder)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(contextlib.redirect_stdout(None))  # the servers' logs
        ranks = enter(blocking(stub_ranks(model, words, STEP_SECONDS), loop))
        ours = enter(routed(ranks, "--routers", routers, "--grpc-port", 0))
        url = smg_worker_url(enter(socket_folder()))
        enter(blocking(stub_engine(handshake_address(f"smg+{url}"), words, STEP_SECONDS), loop))
        theirs = enter(smg(url, model, "--log-level", "warn"))
        yield {
            name: enter(blocking(Clients(server, model, words), loop))
            for name, server in (("twinpool", ours), ("smg", theirs))
        }


async def _direct_ttft_ms(words):
    """With no router: the client's own time, and that of a handler here that answers at once."""

    async def answer(http):
        await http.read()
        return web.Response(body=DONE)

    app = web.Application()
    app.router.add_post(DIALECTS["chat"], answer)
    with socket.create_server(("127.0.0.1", 0)) as sock:
        server = SimpleNamespace(url=f"http://127.0.0.1:{sock.getsockname()[1]}", output="")
        async with serving(app, sock, None), Clients(server, "", words) as clients:
            return await clients.lone_ttft_ms()


async def _compare(clients, dialects, rounds):
    figures = {name: {} for name in clients}
    for dialect in dialects:
        runs = {name: [] for name in clients}
        for each in clients.values():
            await each.cpu_micros(dialect, 2, SHORT_TOKENS)  # warms it up
        for _, name in itertools.product(range(rounds), clients):
            runs[name].append(await clients[name].costs(dialect))
        for name, costs in runs.items():
            medians = {key: statistics.median(run[key] for run in costs) for key in costs[0]}
            figures[name][dialect] = medians
    figures["twinpool"]["daisi"] = await clients["twinpool"].costs("daisi")
    direct = await _direct_ttft_ms(clients["twinpool"].words)
    for name, each in clients.items():
        figures[name]["lone_ttft_ms"] = ttft = await each.lone_ttft_ms()
        figures[name]["added_ttft_ms"] = ttft - direct
        figures[name]["poisson"] = await each.poisson()
    figures["twinpool"]["many_streams"] = await clients["twinpool"].many_streams()
    return figures


def measure(routers=1, dialects=tuple(DIALECTS), rounds=ROUNDS):
    """For "twinpool" and "smg": by dialect `token_us` and `request_us` of CPU, and `lone_ttft_ms`.

    `added_ttft_ms` is that, less the time with no router. `poisson` has `request_us` and `ttft_ms`.

    Twinpool also has the dialect `daisi`, and `many_streams` with `open`, `dropped` and
    `tokens_per_second`. With several routers, that CPU is of all processes, and `hub_token_us` and
    `hub_request_us` are the hub's.
    """
    allow_many_connections()
    with background_loop() as loop, servers(loop, routers) as clients:
        return run_threadsafe(loop, _compare(clients, dialects, rounds))


if __name__ == "__main__":
    for server, figures in measure(*map(int, sys.argv[1:2])).items():
        for name, figure in figures.items():
            parts = figure.items() if isinstance(figure, dict) else [("median", figure)]
            print(f"{server:9}{name:14}", ", ".join(f"{key} {value:.4g}" for key, value in parts))
