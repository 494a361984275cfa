"""The little that the gateway reads of an answer, in OpenAI's shape or that of `/generate`."""

from collections.abc import Iterator
from typing import Any

from orchestrator.backends.proxy.upstream import Json


def results(answer: Any) -> list[Json]:
    """One for each choice in an answer or an event."""
    if isinstance(answer, list):
        return answer
    return [answer] if "meta_info" in answer else answer.get("choices") or []


def numbered(answer: Any) -> Iterator[tuple[int, Json]]:
    return ((result.get("index", place), result) for place, result in enumerate(results(answer)))


def details(result: Json) -> Json:
    """The object that has a result's `finish_reason`."""
    meta: Json = result.get("meta_info", result)
    return meta


def abort_reason(answer: Any) -> Json | None:
    """SGLang can abort a request and still answer 200."""
    for result in results(answer):
        reason = details(result).get("finish_reason")
        if isinstance(reason, dict) and reason.get("type") == "abort":
            return reason
        if reason == "abort":
            return {"type": "abort"}
    return None


def count(answer: Any, key: str) -> int:
    """Of `prompt_tokens`, `cached_tokens` or `completion_tokens`. 0 if it does not say."""
    if isinstance(answer, dict) and (usage := answer.get("usage")):
        return usage.get(key) or (usage.get("prompt_tokens_details") or {}).get(key) or 0
    return sum(details(result).get(key) or 0 for result in results(answer))
