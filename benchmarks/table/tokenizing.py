"""A megabyte of text through each route that tokenizes, beside the bare tokenizer."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer

from benchmarks.table.bench import Bench
from benchmarks.table.dialects import grpc_port
from benchmarks.table.load import post_seconds
from benchmarks.table.rows import Row, growth, in_turns
from benchmarks.texts import text_of
from engine_core.loading.model_files import fetch_model
from orchestrator.api.vertex.methods import SCHEMA
from tests.support.rpc import channel_to
from tests.support.server import Server

MEGABYTE = 10**6
ROUNDS = 3


def rows(bench: Bench) -> Iterator[Row]:
    bare = Tokenizer.from_file(str(fetch_model(bench.model, weights=False) / "tokenizer.json"))
    text = text_of("prose", MEGABYTE)
    routes = {
        "/tokenize": (_tokenize, text),
        "Vertex's :countTokens": (_vertex_rest, text, "countTokens"),
        "Vertex's :computeTokens": (_vertex_rest, text, "computeTokens"),
        "Vertex's ComputeTokens over gRPC": (_vertex_grpc, text),
    }
    with bench.ours("--grpc-port", 0) as server:
        turns = [server.turn(*route) for route in routes.values()]
        limit, *seconds = in_turns([lambda: _bare_seconds(bare, text), *turns], ROUNDS)
        for name, ours in zip(routes, seconds, strict=True):
            yield Row(f"1 MB of prose through {name}", "s", ours, "the bare tokenizer", limit)
        pause = server.measure(_longest_pause, text, rounds=ROUNDS)
        yield Row(
            "Longest wait of other clients meanwhile", "s", pause, "the bare tokenizer", limit
        )
        for kind in ("Markdown", "code"):
            other = text_of(kind, MEGABYTE)
            name, limit = f"1 MB of {kind} through /tokenize", _bare_seconds(bare, other)
            yield Row(name, "s", server.measure(_tokenize, other), "the bare tokenizer", limit)
        texts = (text_of("prose", n * MEGABYTE // 10) for n in (4, 40))
        costs = (server.measure(_tokenize, each, rounds=2) for each in texts)
        yield growth("/tokenize, from 0.4 to 4 MB", *costs, 10)
        costs = (server.measure(_tokenize_chat, turns, rounds=ROUNDS) for turns in (400, 4000))
        yield growth("a chat's template and tokens, from 400 to 4,000 turns", *costs, 10)


def _bare_seconds(tokenizer: Tokenizer, text: str) -> float:
    started = time.perf_counter()
    assert tokenizer.encode_batch_fast([text])[0].ids
    return time.perf_counter() - started


def _tokenize(server: Server, text: str) -> float:
    return post_seconds(server, "/tokenize", {"prompt": text})


def _tokenize_chat(server: Server, turns: int) -> float:
    text, roles = text_of("prose", 100 * turns), ("assistant", "user")
    messages = [{"role": roles[n % 2], "content": text[n * 100 :][:100]} for n in range(turns)]
    return post_seconds(server, "/tokenize", {"messages": messages})


def _vertex_rest(server: Server, text: str, verb: str) -> float:
    return post_seconds(
        server, f"/v1/endpoints/0:{verb}", {"contents": [{"parts": [{"text": text}]}]}
    )


def _vertex_grpc(server: Server, text: str) -> float:
    contents = [{"parts": [{"text": text}]}]
    request = SCHEMA.message("ComputeTokensRequest")(endpoint="endpoints/0", contents=contents)
    with channel_to(grpc_port(server)) as channel:
        call = channel.unary_unary("/google.cloud.aiplatform.v1.LlmUtilityService/ComputeTokens")
        started = time.perf_counter()
        call(request.SerializeToString())
        return time.perf_counter() - started


def _longest_pause(server: Server, text: str) -> float:
    with ThreadPoolExecutor(1) as thread:
        work, waits = thread.submit(_vertex_rest, server, text, "computeTokens"), [0.0]
        while not work.done():
            waits.append(post_seconds(server, "/health", None))
        work.result()
    return max(waits)
