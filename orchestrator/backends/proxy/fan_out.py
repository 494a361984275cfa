"""Splits a request into parts of one sample, as a handoff needs, and joins their answers."""

from dataclasses import dataclass
from typing import Any

from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import check_size, invalid
from orchestrator.backends.proxy.shapes import numbered
from orchestrator.backends.proxy.upstream import Json
from wire_protocol.config import limits

GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
# A lone prompt nests lists this deep. One level more makes it a batch.
_PROMPT_DEPTHS = {"text": 0, "input_ids": 1, "input_embeds": 2}


@dataclass(frozen=True, eq=False)
class Part:
    body: Json
    first_prompt: int = 0
    sample: int = 0
    samples: int = 1

    def index(self, own_index: int) -> int:
        """Maps an index in this part's answer to one among the choices of the client's request."""
        return (self.first_prompt + own_index) * self.samples + self.sample


def batch_size(path: str, body: Json) -> int | None:
    """Returns the number of prompts in a batch, or None for a lone prompt."""
    depths = _PROMPT_DEPTHS if path == GENERATE else {}
    if path == COMPLETIONS:
        prompt = body.get("prompt")
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        depths = {"prompt": 1 if is_ids else 0}
    for key, depth in depths.items():
        inner = body.get(key)
        for _ in range(depth):
            inner = inner[0] if isinstance(inner, list) and inner else None
        if isinstance(inner, list) and inner:
            check_size(key, len(body[key]), limits.MAX_BATCH_CHOICES, "prompts")
            return len(body[key])
    return None


def split(path: str, body: Json, body_bytes: int, by_prompt: bool) -> list[Part]:
    n, prompts = _samples(path, body), batch_size(path, body)
    check_size("n", n * (prompts or 1), limits.MAX_BATCH_CHOICES, "choices with all the prompts")
    bodies = [body]
    if by_prompt and prompts:
        bodies = [body | {"prompt": prompt} for prompt in body["prompt"]]
        body_bytes += (prompts - 1) * len(repr(body | {"prompt": None}))
    if n * len(bodies) > 1:
        check_size("n", n * body_bytes, limits.MAX_BODY_BYTES, "bytes once each choice has a body")
    return [
        Part(_as_sample(path, each, sample) if n > 1 else each, first, sample, n)
        for first, each in enumerate(bodies)
        for sample in range(n)
    ]


def _samples(path: str, body: Json) -> int:
    holders, prefix = [body], ""
    if path == GENERATE:
        given = Fields(body).take("sampling_params", Json | list[Json], {})
        holders, prefix = given if isinstance(given, list) else [given], "sampling_params"
    counts = {Fields(holder, prefix).take("n", int, 1) for holder in holders} or {1}
    n: int = counts.pop()
    if counts or not 1 <= n <= limits.MAX_N:
        raise invalid("n", f"must be one number from 1 to {limits.MAX_N}")
    return n


def _as_sample(path: str, body: Json, sample: int) -> Json:
    def alone(holder: Json, seed_key: str) -> Json:
        seed = holder.get(seed_key)
        return holder | {"n": 1} | ({seed_key: seed + sample} if isinstance(seed, int) else {})

    if path == GENERATE:
        given = body["sampling_params"]
        body = body | {"sampling_params": _each(given, lambda one: alone(one, "sampling_seed"))}
    else:
        body = alone(body, "seed") | ({"best_of": 1} if body.get("best_of") == body["n"] else {})
    for key in ("rid", "request_id"):
        if body.get(key):  # An engine refuses two requests with one id.
            body[key] = _each(body[key], lambda rid: f"{rid}-{sample}")
    return body


def _each(given: Any, change: Any) -> Any:
    return [change(one) for one in given] if isinstance(given, list) else change(given)


def join(path: str, answers: dict[Part, Any]) -> Any:
    """Returns the one answer to a request that does not stream."""
    if len(answers) == 1:
        return next(iter(answers.values()))
    by_index = {
        part.index(own): result
        for part, answer in answers.items()
        for own, result in numbered(answer)
    }
    ordered = sorted(by_index.items())
    if path == GENERATE:
        return [result for _, result in ordered]
    choices = [result | {"index": index} for index, result in ordered]
    usages = {part: answer["usage"] for part, answer in answers.items() if answer.get("usage")}
    return next(iter(answers.values())) | {"choices": choices, "usage": join_usage(usages)}


def join_usage(usages: dict[Part, Json]) -> Json:
    """Sums the usages. Each prompt counts once, however many samples it has."""
    total: Json = {}
    for part, usage in usages.items():
        _add(total, {k: v for k, v in usage.items() if not (part.sample and "prompt" in k)})
    total["total_tokens"] = total.get("prompt_tokens", 0) + total.get("completion_tokens", 0)
    return total


def _add(total: Json, more: Json) -> None:
    for key, value in more.items():
        known = total.get(key)
        if isinstance(known, dict) and isinstance(value, dict):
            _add(known, value)
        elif isinstance(known, int) and isinstance(value, int):
            total[key] += value
        elif known is None:
            total[key] = value
