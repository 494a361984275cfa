"""Merges the prompt's logprobs, which only the prefill worker has, into decode's answers."""

from typing import Any

from orchestrator.backends.proxy.fan_out import GENERATE
from orchestrator.backends.proxy.handoff import HttpHandoff, scores_echo
from orchestrator.backends.proxy.shapes import numbered
from orchestrator.backends.proxy.upstream import Json

_PROMPT_SCORES = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")


class PromptScores:
    def __init__(self, handoff: HttpHandoff) -> None:
        body, info = handoff.body, handoff.decode.info
        assert info
        self._is_native = handoff.upstream.path == GENERATE
        self.wanted = bool(body.get("return_logprob") if self._is_native else scores_echo(body))
        self._is_cumulative = self._is_native and not info.server_info.incremental_streaming_output
        self._generated = 0 if body.get("max_tokens") == 0 else 1  # These tokens come from prefill.
        self._sources: dict[int, Json] = {}
        self._sent: set[int] = set()

    def on_prefilled(self, answer: Any) -> None:
        if self.wanted:
            self._sources = dict(numbered(answer))

    def merge_into(self, answer: Any) -> None:
        for index, result in numbered(answer) if self._sources else ():
            if index in self._sources and (self._is_cumulative or index not in self._sent):
                self._sent.add(index)
                holder = "meta_info" if self._is_native else "logprobs"
                target = result[holder] = result.get(holder) or {}
                for key, scores in self._of_prompt(self._sources[index].get(holder) or {}).items():
                    target[key] = scores + (target.get(key) or [])

    def _of_prompt(self, source: Json) -> dict[str, list[Any]]:
        lists = {key: value for key, value in source.items() if isinstance(value, list)}
        if self._is_native:
            return {key: lists[key] for key in _PROMPT_SCORES if key in lists}
        return {key: value[: len(value) - self._generated] for key, value in lists.items()}
