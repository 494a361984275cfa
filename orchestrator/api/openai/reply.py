"""The envelope, usage and per-token path that chat and completions replies share."""

import time
from abc import abstractmethod
from typing import Any

import msgspec
from aiohttp import web

from orchestrator.api.core.generation import Choice, Generation
from orchestrator.api.http.reply import DONE, Reply, event
from orchestrator.api.http.responses import encode
from orchestrator.api.openai.options import OpenAIOptions
from wire_protocol.outputs import Token

_HOLE = "\0hole"


class _Scored(msgspec.Struct, gc=False):
    logprob: float | None
    rank: int | None
    decoded_token: str


class Cursor:
    """A record of how much of a choice has been sent."""

    def __init__(self) -> None:
        self.started = False
        self.chars = 0
        self.ids = 0
        self.logprobs = 0
        # Once chunks differ only in their text, this holds the bytes before and after it.
        self.frame: tuple[bytes, bytes] | None = None


class OpenAIReply(Reply):
    whole_object: str
    chunk_object: str

    def __init__(self, http: web.Request, options: OpenAIOptions) -> None:
        super().__init__(http, options.spelling)
        self.options = options
        self._created = int(time.time())
        self._cursors: dict[int, Cursor] = {}
        self._scored_prompts: dict[Generation, msgspec.Raw] = {}
        self._only_text = not (
            options.request.return_logprob or options.return_token_ids or options.continuous_usage
        )

    @abstractmethod
    def describe(
        self, generation: Generation, choice: Choice, cursor: Cursor, text: str
    ) -> dict[str, Any] | None:
        """Returns the route's own keys for a choice's output past `cursor`, or None to skip it."""

    @abstractmethod
    def plain_keys(self, choice: Choice, text: str) -> dict[str, Any] | None:
        """Returns what `describe` would, or None unless all further text passes unchanged."""

    def whole(self) -> Any:
        choices = [
            self._entry(generation, choice, Cursor(), choice.text)
            for generation in self.generations
            for choice in generation.choices
        ]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def events(self, generation: Generation, choice: Choice) -> bytes:
        text = choice.take_text()
        cursor = self._cursors.get(choice.index)
        if cursor is None:
            cursor = self._cursors[choice.index] = Cursor()
        elif cursor.frame and not choice.ending:
            return encode(text).join(cursor.frame) if text else b""

        entry = self._entry(generation, choice, cursor, text)
        if self._only_text and cursor.started and not choice.ending:
            cursor.frame = self._frame(choice)
        if entry is None:
            return b""
        chunk = self._chunk([entry])
        if self.options.continuous_usage:
            chunk["usage"] = _usage(
                generation.prompt_tokens, len(choice.tokens), generation.prompt.cached_tokens
            )
        return event(chunk)

    def closing_events(self) -> bytes:
        if not self.options.include_usage:
            return DONE
        return event(self._chunk([]) | {"usage": self._usage()}) + DONE

    def best(self, token: Token) -> list[tuple[int, float]]:
        """Returns an output token's top logprobs, without any extra that the prompt asked for."""
        return (token.top or [])[: self.options.logprobs]

    def prompt_logprobs(self, generation: Generation) -> dict[str, Any]:
        """Returns the `prompt_logprobs` key in vLLM's shape, if it was asked for."""
        if self.options.prompt_logprobs is None:
            return {}
        if generation not in self._scored_prompts:
            # Each position is encoded alone, as its objects are many times larger than its JSON.
            positions = b",".join(encode(self._scored(each)) for each in generation.prompt.scored)
            self._scored_prompts[generation] = msgspec.Raw(b"[%s]" % positions)
        return {"prompt_logprobs": self._scored_prompts[generation]}

    def _scored(self, token: Token) -> dict[int, _Scored] | None:
        if token.logprob is None:
            return None
        text, top = self.service.tokenizer.token_text, token.top or []
        rank = next((rank for rank, (id, _) in enumerate(top, 1) if id == token.id), None)
        scored = {token.id: _Scored(finite(token.logprob), rank, text(token.id))}
        for rank, (id, logprob) in enumerate(top[: self.options.prompt_logprobs], 1):
            scored.setdefault(id, _Scored(finite(logprob), rank, text(id)))
        return scored

    def take_logprob_span(self, choice: Choice, cursor: Cursor) -> slice:
        """Returns the span of tokens whose text is newly sent, which excludes a stop string's."""
        if choice.ending and not isinstance(choice.matched, str):
            end = len(choice.tokens)
        else:
            end = choice.tokens_within(cursor.chars)
        start, cursor.logprobs = cursor.logprobs, end
        return slice(start, end)

    def _entry(
        self, generation: Generation, choice: Choice, cursor: Cursor, text: str
    ) -> dict[str, Any] | None:
        cursor.chars += len(text)
        keys = self.describe(generation, choice, cursor, text)
        if keys is None:
            return None
        entry = {"index": choice.index, "logprobs": None, "finish_reason": choice.ending} | keys
        if self.options.return_token_ids:
            entry["token_ids"] = [token.id for token in choice.tokens[cursor.ids :]]
            cursor.ids = len(choice.tokens)
            if not cursor.started:
                entry["prompt_token_ids"] = generation.request.input_ids
        if choice.ending:
            entry |= {"stop_reason": choice.matched, "route": choice.route}
        cursor.started = True
        return entry

    def _frame(self, choice: Choice) -> tuple[bytes, bytes] | None:
        if (keys := self.plain_keys(choice, _HOLE)) is None:
            return None
        entry = {"index": choice.index, "logprobs": None, "finish_reason": None} | keys
        # The client chooses the id, which comes earlier, so the last hole is the real one.
        before, _, after = event(self._chunk([entry])).rpartition(encode(_HOLE))
        return before, after

    def _chunk(self, choices: list[Any]) -> dict[str, Any]:
        chunk = self._envelope(self.chunk_object, choices)
        if self.options.include_usage:
            chunk["usage"] = None
        return chunk

    def _envelope(self, kind: str, choices: list[Any]) -> dict[str, Any]:
        return {
            "id": self.options.request.rid,
            "object": kind,
            "created": self._created,
            "model": self.service.model_name,
            "choices": choices,
        }

    def _usage(self) -> dict[str, Any]:
        return _usage(
            sum(generation.prompt_tokens for generation in self.generations),
            sum(generation.completion_tokens for generation in self.generations),
            sum(generation.prompt.cached_tokens for generation in self.generations),
        )


def _usage(prompt: int, completion: int, cached: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def finite(logprob: float | None) -> float | None:
    """Replaces minus infinity, which JSON lacks, with -9999 as OpenAI does."""
    return None if logprob is None else max(logprob, -9999.0)
