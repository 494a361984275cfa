"""What sampling features, grammars, prompt scoring and sessions cost."""

import json
import statistics
import time
import uuid
from collections.abc import Iterator
from typing import Any

from benchmarks.table.bench import Bench, Subject
from benchmarks.table.limits import ARITHMETIC, HARDWARE, Model
from benchmarks.table.load import (
    SAMPLED,
    first_token_seconds,
    fresh_prompt,
    post_seconds,
    throughput,
)
from benchmarks.table.rows import Row, growth, in_turns
from tests.support.server import Server

PLAIN = SAMPLED | {"prompt": "Write a list of towns as JSON:"}
TOWN = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "people": {"type": "integer"}},
    "required": ["name", "people"],
    "additionalProperties": False,
}
# Too long to finish, so that every token has a real mask.
TOWNS = {"type": "array", "items": TOWN, "minItems": 50}
FEATURES: dict[str, dict[str, Any]] = {
    "Plain again, which shows the noise": {},
    "JSON grammar": {"json_schema": json.dumps(TOWNS)},
    "Regex grammar": {"regex": r"([A-Z][a-z]+, [0-9]{3,6}\n){50}"},
    "Penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3},
    "Top-5 logprobs": {"logprobs": 5},
    "4 stop strings": {"stop": ["\nUser 42:", "the very end.", "###END###", "</answer>"]},
    "100 logit biases": {"logit_bias": dict.fromkeys(map(str, range(100, 200)), -1)},
    "Typical-p and min-p": {"typical_p": 0.9, "min_p": 0.05},
    "Top-p 0.99 with no top-k": {"temperature": 1, "top_k": -1, "top_p": 0.99},
    "`no_repeat_ngram`": {
        "custom_logit_processor": "no_repeat_ngram",
        "custom_params": {"ngram_size": 3},
    },
}
OUTPUT, ROUNDS = 20, 2
SCORED = 1024
HISTORY, TURN = 200, 25


def rows(bench: Bench) -> Iterator[Row]:
    model = Model(bench.model)
    # A feature changes the text, and so how much of it drafts would guess.
    with bench.ours("--draft-tokens", 0) as server:
        yield from _sampling(server)
        yield from _new_grammars(server)
        yield from _scoring(server, model)
        yield from _sessions(server, model)


def _sampling(server: Subject) -> Iterator[Row]:
    for fields in FEATURES.values():  # The first use of some loads a tokenizer or a kernel.
        server.measure(throughput, 1, 0, 2, PLAIN | fields)
    for streams, label in {1: "1 stream", 16: "16 streams"}.items():
        for name, fields in FEATURES.items():
            turns = [server.turn(throughput, streams, 0, OUTPUT, PLAIN | f) for f in (fields, {})]
            ours, plain = in_turns(turns, ROUNDS)
            yield Row(f"{name}, {label}", "tokens/s", ours, "plain requests", plain)


def _new_grammars(server: Subject) -> Iterator[Row]:
    """The two larger are long enough to be compiled first in a process of their own."""
    plain, seconds = server.measure(first_token_seconds, 16, rounds=3), {}
    for size in (20, 200, 2000):
        seconds[size] = server.measure(_new_schema_seconds, size, rounds=3 if size < 2000 else 1)
        name = f"First token under a new schema of {size:,} objects"
        yield Row(name, "s", seconds[size], "no grammar", plain)
    yield growth("a new schema, from 200 to 2,000 objects", seconds[200], seconds[2000], 10)


def _scoring(server: Subject, model: Model) -> Iterator[Row]:
    short, usual = in_turns([server.turn(_scoring_seconds, n) for n in (SCORED // 10, SCORED)], 2)
    limit = model.prompt_seconds(SCORED, draws=SCORED)
    yield Row("Scoring a 1,024-token prompt", "s", usual, ARITHMETIC, limit)
    job = limit / model.prompt_seconds(SCORED // 10, draws=SCORED // 10)
    yield growth("scoring, from 102 to 1,024 tokens (job: its arithmetic)", short, usual, job)


def _sessions(server: Subject, model: Model) -> Iterator[Row]:
    costs, limits = [], []
    for history in (HISTORY, 10 * HISTORY):
        costs.append(server.measure(_turn_seconds, history))
        limits.append(model.prompt_seconds(TURN + 1, history=history))
        name = f"A session's turn of 25 tokens, after {history:,}: first token"
        yield Row(name, "s", costs[-1], HARDWARE, limits[-1])
    name = "a turn, from 200 to 2,000 before (job: its arithmetic)"
    yield growth(name, *costs, limits[1] / limits[0])


def _new_schema_seconds(server: Server, size: int) -> float:
    properties = {uuid.uuid4().hex[:12]: TOWN for _ in range(size)}
    schema = TOWN | {"properties": properties, "required": list(properties)}
    return first_token_seconds(server, 16, {"json_schema": json.dumps(schema)})


def _scoring_seconds(server: Server, tokens: int) -> float:
    body = {"prompt": fresh_prompt(tokens), "echo": True, "logprobs": 1, "max_tokens": 0}
    return post_seconds(server, "/v1/completions", body)


def _turn_seconds(server: Server, history: int) -> float:
    """The median of five turns, each of which continues the one before."""
    session, times = {"id": server.post("/open_session", {})}, []
    for tokens in (history, *[TURN] * 5):
        body = {"text": f" {fresh_prompt(tokens)}", "sampling_params": {"max_new_tokens": 1}}
        started = time.perf_counter()
        answer = server.post("/generate", body | {"session_params": session})
        times.append(time.perf_counter() - started)
        session["rid"] = answer["meta_info"]["id"]
    server.post("/close_session", {"session_id": session["id"]})
    return statistics.median(times[1:])
