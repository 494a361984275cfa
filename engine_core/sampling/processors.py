"""Named logit processors: the built-in ones, and those installed under an entry point.

The router builds a processor to check its parameters, so this module never imports torch.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.metadata import EntryPoints, entry_points
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError

ENTRY_POINT_GROUP = "twinpool.logit_processors"

# A processor edits one row of logits in place, given the tokens and the prompt's length.
Processor = Callable[[Any, list[int], int], None]
# A factory makes one sequence's processor from `custom_params`, or raises ValueError.
ProcessorFactory = Callable[[dict[str, Any], Vocabulary], Processor]

_MAX_BAD_WORDS = 1024
_MAX_BAD_WORD_LENGTH = 128
_MAX_NGRAM_SIZE = 64
_CACHED_WORD_LISTS = 16
_TOKEN_BYTES = array("I").itemsize


def build_processor(name: str, params: dict[str, Any], vocabulary: Vocabulary) -> Processor:
    factory = _find(name)
    try:
        return factory(params, vocabulary)
    except ValueError as error:
        raise RequestError(f"Bad custom_params for {name}: {error}", "custom_params") from error


def _find(name: str) -> ProcessorFactory:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name in _installed().names:
        factory: ProcessorFactory = _installed()[name].load()
        return factory
    known = ", ".join(sorted({*_BUILT_IN, *_installed().names}))
    raise RequestError(
        f"custom_logit_processor must name a processor installed on the server ({known}). "
        "Serialized code is never loaded.",
        "custom_logit_processor",
    )


@cache
def _installed() -> EntryPoints:
    return entry_points(group=ENTRY_POINT_GROUP)


class _Params(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _TokenIds(_Params):
    token_ids: Annotated[list[int], msgspec.Meta(min_length=1)]


def _token_ids(params: dict[str, Any], vocabulary: Vocabulary) -> NDArray[np.int64]:
    ids = msgspec.convert(params, _TokenIds).token_ids
    if min(ids) < 0 or max(ids) >= vocabulary.size:
        raise ValueError(f"token_ids must be from 0 to {vocabulary.size - 1}")
    return np.unique(ids)


class AllowedTokens:
    def __init__(self, params: dict[str, Any], vocabulary: Vocabulary) -> None:
        self._ids = _token_ids(params, vocabulary)

    def __call__(self, logits: Any, tokens: list[int], prompt_length: int) -> None:
        allowed = logits[self._ids]
        logits.fill_(-math.inf)
        logits[self._ids] = allowed


class BannedTokens:
    def __init__(self, params: dict[str, Any], vocabulary: Vocabulary) -> None:
        self._ids = _token_ids(params, vocabulary)

    def __call__(self, logits: Any, tokens: list[int], prompt_length: int) -> None:
        logits[self._ids] = -math.inf


class _Words(_Params):
    words: Annotated[
        list[Annotated[str, msgspec.Meta(pattern=r"\S", max_length=_MAX_BAD_WORD_LENGTH)]],
        msgspec.Meta(min_length=1, max_length=_MAX_BAD_WORDS),
    ]


class BadWords:
    """Bans the last token of each word, as it is tokenized with and without a leading space."""

    def __init__(self, words: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self._endings: dict[bytes, list[int]] = defaultdict(list)  # A key is a word's start.
        self._lengths: dict[int, set[int]] = defaultdict(set)  # A key is the last of those tokens.
        for word in words:
            for spelling in (word.lstrip(), " " + word.lstrip()):
                *leading, last = vocabulary.encode(spelling)
                if last < vocabulary.size:
                    self._endings[_packed(leading)].append(last)
                if leading:
                    self._lengths[leading[-1]].add(len(leading))

    def __call__(self, logits: Any, tokens: list[int], prompt_length: int) -> None:
        lengths = self._lengths.get(tokens[-1], set())
        tail = _packed(tokens[max(prompt_length, len(tokens) - max(lengths, default=0)) :])
        for size in (_TOKEN_BYTES * length for length in (0, *lengths)):
            if size <= len(tail) and (banned := self._endings.get(tail[len(tail) - size :])):
                logits[banned] = -math.inf


def _packed(tokens: list[int]) -> bytes:
    return array("I", tokens).tobytes()


# Tokenizing the words is the cost, and the result has no state, so sequences share it.
_shared_bad_words = lru_cache(_CACHED_WORD_LISTS)(BadWords)


def _bad_words(params: dict[str, Any], vocabulary: Vocabulary) -> Processor:
    return _shared_bad_words(tuple(msgspec.convert(params, _Words).words), vocabulary)


class _Ngram(_Params):
    ngram_size: Annotated[int, msgspec.Meta(ge=1, le=_MAX_NGRAM_SIZE)]
    include_prompt: bool = False


class NoRepeatNgram:
    def __init__(self, params: dict[str, Any], vocabulary: Vocabulary) -> None:
        self._params = msgspec.convert(params, _Ngram)
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self._indexed = 0

    def __call__(self, logits: Any, tokens: list[int], prompt_length: int) -> None:
        leading = self._params.ngram_size - 1
        first = 0 if self._params.include_prompt else prompt_length
        for last in range(max(self._indexed, first + leading), len(tokens)):
            self._followers[tuple(tokens[last - leading : last])].add(tokens[last])
        self._indexed = len(tokens)
        if banned := self._followers.get(tuple(tokens[len(tokens) - leading :])):
            logits[list(banned)] = -math.inf


# These are not entry points, since a Ray job runs from a checkout that was never installed.
_BUILT_IN: dict[str, ProcessorFactory] = {
    "allowed_tokens": AllowedTokens,
    "bad_words": _bad_words,
    "banned_tokens": BannedTokens,
    "no_repeat_ngram": NoRepeatNgram,
}
