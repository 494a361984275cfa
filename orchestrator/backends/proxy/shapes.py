"""Reads the few fields that the gateway needs of an answer, in OpenAI's shape or SGLang's."""

from collections.abc import Iterator
from typing import Any

from orchestrator.backends.proxy.upstream import Json


def results(answer: Any) -> list[Json]:
    """Returns one object for each choice in an answer or an event."""
    if isinstance(answer, list):
        return answer
    return [answer] if "meta_info" in answer else answer.get("choices") or []


def numbered(answer: Any) -> Iterator[tuple[int, Json]]:
    return ((result.get("index", place), result) for place, result in enumerate(results(answer)))


def details(result: Json) -> Json:
    """Returns the object that has a result's `finish_reason`."""
    meta: Json = result.get("meta_info", result)
    return meta


def count(answer: Any, key: str) -> int:
    """Returns `prompt_tokens`, `cached_tokens` or `completion_tokens`, or 0 if none is given."""
    if isinstance(answer, dict) and (usage := answer.get("usage")):
        return usage.get(key) or (usage.get("prompt_tokens_details") or {}).get(key) or 0
    return sum(details(result).get(key) or 0 for result in results(answer))
