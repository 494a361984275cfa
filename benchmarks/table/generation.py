"""Prompts of each length, numbers of streams, and each model."""

import random
from collections.abc import Iterator

from benchmarks.table.bench import LLAMA, LLAMA_LARGER, LLAMA_Q8, VLLM, Bench, Subject
from benchmarks.table.limits import ARITHMETIC, HARDWARE, MEMORY, Model
from benchmarks.table.load import chat, first_token_seconds, fresh_prompt, lone_rate, throughput
from benchmarks.table.rows import Figure, Row, combine, growth, inverse
from tests.support.images import REAL_VISION_MODEL, data_url, noise
from tests.support.server import Server

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
USUAL_PROMPT, LONG_PROMPT = 1024, 8000
PROMPT_ROUNDS = {16: 9, USUAL_PROMPT: 3, LONG_PROMPT: 1}
PROMPT, OUTPUT = 128, 64  # of a stream
BRIEF = 16, 32  # the same, where 256 streams would take too long
IMAGE_PROMPT = 80  # tokens: a tile's 64, and the text around them


def prompts(bench: Bench) -> Iterator[Row]:
    def measure(subject: Subject, *lengths: int) -> dict[int, Figure]:
        return {
            n: subject.measure(first_token_seconds, n, rounds=PROMPT_ROUNDS[n]) for n in lengths
        }

    model, peers, ours = Model(bench.model), {}, {}
    for name in (LLAMA, VLLM):
        with bench.peer(name) as peer:
            peers[name] = measure(peer, 16, USUAL_PROMPT)
    with bench.ours() as server:
        for tokens in PROMPT_ROUNDS:
            ours |= measure(server, tokens)
            name = f"First token of a lone {tokens:,}-token prompt"
            yield Row(name, "s", ours[tokens], HARDWARE, model.prompt_seconds(tokens))
            for peer, figures in peers.items():
                if tokens in figures:
                    target = 1.25 if (peer, tokens) == (VLLM, USUAL_PROMPT) else None
                    yield Row(name, "s", ours[tokens], peer, figures[tokens], target)
        handoff = server.measure(_handoff_ms, rounds=3)
    prefill = combine(lambda seconds: 1e3 * seconds, ours[USUAL_PROMPT])
    yield Row("`handoff_ms` of a 1,024-token prompt", "ms", handoff, "its prefill", prefill)
    job = model.arithmetic_seconds(LONG_PROMPT) / model.arithmetic_seconds(USUAL_PROMPT)
    name = "a prompt, from 1,024 to 8,000 tokens (job: its arithmetic)"
    yield growth(name, ours[USUAL_PROMPT], ours[LONG_PROMPT], job)


def streams(bench: Bench) -> Iterator[Row]:
    model, lone, batch = Model(bench.model), {}, {}
    for name in (LLAMA, LLAMA_Q8):
        with bench.peer(name) as peer:
            lone[name], batch[name] = _lone(peer), _batch(peer)
    with bench.ours() as server:
        usual = _lone(server)
        yield from _beside_limit_and_peer(_lone_row("", model, usual), LLAMA, lone[LLAMA])
        row = _batch_row("", model, _batch(server, rounds=3))
        yield from _beside_limit_and_peer(row, LLAMA, batch[LLAMA], target=2)
        few, many = server.measure(throughput, 25, *BRIEF), server.measure(throughput, 256, *BRIEF)
        limit = model.throughput(256, *BRIEF)
        yield Row("256 streams, 16 tokens in and 32 out", "tokens/s", many, HARDWARE, limit)
        yield growth("from 25 to 256 streams", inverse(few, 25), inverse(many, 256), 256 / 25)
        long = server.measure(lone_rate, PROMPT, 10 * OUTPUT)
        job = 10 * model.lone_rate(PROMPT + OUTPUT / 2) / model.lone_rate(PROMPT + 5 * OUTPUT)
        name = "an answer, from 64 to 640 tokens (job: the bytes read)"
        yield growth(name, inverse(usual), inverse(long, 10), job)
    with bench.ours("--quantization", "int8") as server:
        yield Row("1 stream with int8", "tokens/s", _lone(server), LLAMA_Q8, lone[LLAMA_Q8])
        ours = _batch(server, rounds=3)
        yield Row("16 streams with int8", "tokens/s", ours, LLAMA_Q8, batch[LLAMA_Q8], 2)


def models(bench: Bench) -> Iterator[Row]:
    def measure(subject: Subject) -> tuple[Figure, Figure, Figure]:
        prompt = subject.measure(first_token_seconds, USUAL_PROMPT)
        return prompt, _lone(subject, rounds=1), _batch(subject)

    with bench.peer(LLAMA_LARGER) as peer:
        theirs = measure(peer)
    model, label = Model(LARGER_MODEL), "SmolLM2-360M: "
    with bench.ours(model=LARGER_MODEL) as server:
        prompt, lone, batch = measure(server)
    limit = model.prompt_seconds(USUAL_PROMPT)
    first = Row(f"{label}first token of 1,024", "s", prompt, ARITHMETIC, limit)
    ours = first, _lone_row(label, model, lone), _batch_row(label, model, batch)
    for row, figure in zip(ours, theirs, strict=True):
        yield from _beside_limit_and_peer(row, LLAMA_LARGER, figure)

    model, label = Model(REAL_VISION_MODEL), "SmolVLM-256M: "
    with bench.ours(model=REAL_VISION_MODEL) as server:
        seconds = server.measure(_image_seconds, rounds=2)
        limit = model.image_seconds(IMAGE_PROMPT)
        yield Row(f"{label}first token after a one-tile image", "s", seconds, ARITHMETIC, limit)
        yield _lone_row(label, model, _lone(server))


def _lone(subject: Subject, rounds: int = 3) -> Figure:
    return subject.measure(lone_rate, PROMPT, OUTPUT, rounds=rounds)


def _batch(subject: Subject, rounds: int = 1) -> Figure:
    return subject.measure(throughput, 16, PROMPT, OUTPUT, rounds=rounds)


def _lone_row(label: str, model: Model, rate: Figure) -> Row:
    limit = model.lone_rate(PROMPT + OUTPUT / 2)
    return Row(f"{label}1 stream, after its first token", "tokens/s", rate, MEMORY, limit)


def _batch_row(label: str, model: Model, rate: Figure) -> Row:
    limit = model.throughput(16, PROMPT, OUTPUT)
    return Row(f"{label}16 streams, 128 tokens in and 64 out", "tokens/s", rate, HARDWARE, limit)


def _beside_limit_and_peer(
    row: Row, peer: str, theirs: Figure, target: float | None = None
) -> tuple[Row, Row]:
    return row, Row(row.name, row.unit, row.ours, peer, theirs, target)


def _handoff_ms(server: Server) -> float:
    params = {"max_new_tokens": 2, "ignore_eos": True}
    body = {"text": fresh_prompt(USUAL_PROMPT), "sampling_params": params}
    route = server.post("/generate", body)["meta_info"]["route"]
    assert route["transferred_tokens"], "the router chose to hand nothing off"
    return route["handoff_ms"]


def _image_seconds(server: Server) -> float:
    url = data_url(noise(640, 480, seed=random.getrandbits(32)))  # a new one, which no cache has
    content = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": "What is this?"},
    ]
    return chat(server, content, 1, {}).times[0]
