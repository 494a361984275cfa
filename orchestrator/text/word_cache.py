"""Tokenizes a short text from the remembered ids of its words, and a long one in parts.

Most of a tokenizer's time goes into finding the words, and most words have been seen before.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import chain, filterfalse, pairwise

from tokenizers import AddedToken

Encode = Callable[[str], list[int]]

SHORT_CHARS = 4096  # so few hold up other streams for a few milliseconds at worst

# The space after one of these ends a word, and belongs to the next.
_WORD_END = "[A-Za-z.,]"
_CUT = re.compile(f" (?<={_WORD_END} )")
_SPACES = ("Ġ", " ")  # as a byte-level vocabulary spells one, and as an added token does
_SPANS_A_CUT = re.compile(f"{_WORD_END}[{''.join(_SPACES)}]")
_PROBE = "It's A b, c. 12345 d  e \n f \tg \u0301h é (i) 'll j \n\nk 日本 l. . m  "
_LONGEST_WORD = 48
_SIMPLE_WORD = re.compile(f"[!-~]{{,{_LONGEST_WORD}}}{_WORD_END}")  # it has no space of its own
_PART_CHARS = 16_384  # the library's cost for a character grows once it outruns the caches
_MOST_WORDS = 1 << 15
_MOST_OPENINGS = 256


def with_word_cache(
    encode: Encode, vocabulary: Mapping[str, int], added: Iterable[AddedToken]
) -> Encode:
    """For a byte-level tokenizer. It is `encode` itself if words depend on their neighbours."""
    swallows_spaces = any(token.lstrip or token.rstrip for token in added)
    if swallows_spaces or _SPANS_A_CUT.search("\n".join(vocabulary)):
        return encode
    spaced_ids = frozenset(id for piece, id in vocabulary.items() if piece.startswith(_SPACES))
    cached = _WordCache(encode, spaced_ids).encode
    return cached if cached(_PROBE) == encode(_PROBE) else encode


class _WordCache(dict[str, tuple[int, ...]]):
    """The ids of each word with a space before it."""

    def __init__(self, encode: Encode, spaced_ids: frozenset[int]) -> None:
        self._encode = encode
        self._encode_opening = lru_cache(_MOST_OPENINGS)(encode)
        self._spaced_ids = spaced_ids

    def encode(self, text: str) -> list[int]:
        """Only for a long text may it be called from another thread."""
        if len(text) > SHORT_CHARS:
            return self._encode_in_parts(text)
        if len(self) >= _MOST_WORDS:
            self.clear()
        first, *words = _CUT.split(text)
        if new := list(filter(_SIMPLE_WORD.fullmatch, filterfalse(self.__contains__, words))):
            self._learn(new)
        opening = self._encode_opening if len(first) <= _LONGEST_WORD else self._encode
        return [*opening(first), *chain.from_iterable(map(self.__getitem__, words))]

    def __missing__(self, word: str) -> tuple[int, ...]:
        ids = tuple(self._encode(" " + word))
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids

    def _encode_in_parts(self, text: str) -> list[int]:
        ids, start = [], 0
        while cut := _CUT.search(text, start + _PART_CHARS):
            ids += self._encode(text[start : cut.start()])
            start = cut.start()
        return ids + self._encode(text[start:])

    def _learn(self, words: list[str]) -> None:
        """In one call, which costs little more than one word's."""
        ids = tuple(self._encode(" " + " ".join(words)))
        starts = [at for at, id in enumerate(ids) if id in self._spaced_ids]
        if len(starts) == len(words):
            spans = pairwise([*starts, len(ids)])
            self.update(zip(words, (ids[start:end] for start, end in spans), strict=True))
