"""The same 16 streams through each dialect that generates, and a short call to Vertex's."""

import contextlib
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.table.bench import Bench, Subject, cpu_seconds
from benchmarks.table.limits import HARDWARE, Model
from benchmarks.table.load import HOT, fresh_prompt, post_seconds, throughput
from benchmarks.table.rows import Figure, Row, combine, in_turns
from tests.support.frontend import Frontend, socket_folder
from tests.support.rpc import Chat, daisi_client
from tests.support.server import Server

STREAMS, PROMPT, OUTPUT = 16, 16, 48
ROUNDS = 2
WIRE = "Engine wire"


def rows(bench: Bench) -> Iterator[Row]:
    limit = Model(bench.model).throughput(STREAMS, PROMPT, OUTPUT)
    with (
        socket_folder() as folder,
        contextlib.closing(Frontend(folder)) as frontend,
        bench.ours("--grpc-port", 0, "--engine-wire", frontend.address) as server,
    ):
        server.measure(lambda _: len(frontend.accept()))  # skipped if the server did not start
        dialects = {
            WIRE: partial(_engine_wire, frontend),
            "Chat": partial(_openai, chat=True),
            "Completions": partial(_openai, chat=False),
            "/generate": _generate,
            "Daisi": _daisi,
        }
        micros: dict[str, Figure] = {}
        for name, dialect in dialects.items():
            rate, micros[name] = _rate_and_router_micros(server, dialect)
            figure = f"{name}: 16 streams, 16 tokens in and 48 out"
            yield Row(figure, "tokens/s", rate, HARDWARE, limit)
        for name in list(dialects)[1:]:
            figure = f"{name}: the router's CPU in that time, for each token"
            yield Row(figure, "µs", micros[name], "the engine wire (no text)", micros[WIRE])
        body = {"contents": [{"parts": [{"text": fresh_prompt(PROMPT)}]}]}
        calls = ("/v1/endpoints/0:countTokens", body), ("/health", None)
        seconds = in_turns([server.turn(post_seconds, *call) for call in calls], 50)
        vertex, health = (combine(lambda each: each * 1e3, each) for each in seconds)
        yield Row("Vertex: :countTokens of 16 tokens", "ms", vertex, "GET /health", health)


def grpc_port(server: Server) -> int:
    return int(re.search(r"gRPC at \S+:(\d+)", server.output)[1])


def _rate_and_router_micros(
    subject: Subject, dialect: Callable[[Server], float]
) -> tuple[Figure, Figure]:
    micros = []

    def measure(server: Server) -> float:
        before = cpu_seconds(server.process.pid)
        rate = dialect(server)
        micros.append((cpu_seconds(server.process.pid) - before) * 1e6 / (STREAMS * OUTPUT))
        return rate

    rate = subject.measure(measure, rounds=ROUNDS)
    return rate, rate if isinstance(rate, str) else min(micros)


def _openai(server: Server, chat: bool) -> float:
    return throughput(server, STREAMS, PROMPT, OUTPUT, chat=chat)


def _generate(server: Server) -> float:
    params = HOT | {"max_new_tokens": OUTPUT, "ignore_eos": True}

    def stream() -> None:
        events = server.post(
            "/generate", {"text": fresh_prompt(PROMPT), "sampling_params": params, "stream": True}
        )
        assert f'"completion_tokens":{OUTPUT},' in events, events[-300:]

    return _rate([stream] * STREAMS)


def _daisi(server: Server) -> float:
    fields = {"max_tokens": OUTPUT, "PreventEOS": True, "RepeatPenalty": 1.0} | HOT
    with daisi_client(grpc_port(server)) as client:
        chats = [Chat(client) for _ in range(STREAMS)]
        rate = _rate([partial(chat.send, fresh_prompt(PROMPT), **fields) for chat in chats])
        assert all(chat.stats().SessionTokenCount == OUTPUT for chat in chats)
    return rate


def _engine_wire(frontend: Frontend, _: Server) -> float:
    started, tokens, finished = time.perf_counter(), 0, 0
    for _ in range(STREAMS):
        prompt = random.choices(range(100, 10_000), k=PROMPT)
        frontend.add(uuid.uuid4().hex, prompt, HOT | {"max_new_tokens": OUTPUT}, stream=True)
    while finished < STREAMS:
        for row in frontend.rows():
            tokens += len(row["output_ids"])
            finished += bool(row["finished_reasons"])
    assert tokens == STREAMS * OUTPUT, "a request was cut short"
    return tokens / (time.perf_counter() - started)


def _rate(streams: list[Callable[[], object]]) -> float:
    with ThreadPoolExecutor(STREAMS) as threads:
        started = time.perf_counter()
        for stream in [threads.submit(stream) for stream in streams]:
            stream.result()
        return STREAMS * OUTPUT / (time.perf_counter() - started)
