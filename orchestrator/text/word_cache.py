"""Tokenizes a short text from the remembered ids of its words, and a long one in parts.

Most of a tokenizer's time goes into finding the words, and most words have been seen before.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, chain, count, filterfalse

import tokenizers
from tokenizers import normalizers

Encode = Callable[[str], list[int]]
TokenBytes = Callable[[int], bytes]

SHORT_CHARS = 4096  # so few hold up other streams for a few milliseconds at worst

# The space after one of these ends a word, and belongs to the next.
_WORD_END = "[A-Za-z.,]"
_CUT = re.compile(f" (?<={_WORD_END} )")
# A byte-level vocabulary spells a space as Ġ, but its added tokens are plain text.
_SPANS_A_CUT = re.compile(f"{_WORD_END}[Ġ ]")
_PROBE = "It's A b, c. 12345 d  e \n f \tg \u0301h é (i) 'll j \n\nk 日本 l. . m  "
_LONGEST_WORD = 48
_PART_CHARS = 16_384  # the library's cost for a character grows once it outruns the caches
_MOST_IDS = 1 << 16
_MOST_OPENINGS = 256


def with_word_cache(
    encode: Encode, token_bytes: TokenBytes, backend: tokenizers.Tokenizer
) -> Encode:
    """For a byte-level tokenizer. It is `encode` itself if words depend on their neighbours."""
    added = backend.get_added_tokens_decoder().values()
    if (
        any(token.lstrip or token.rstrip or token.single_word for token in added)
        or not _keeps_words_apart(backend.normalizer)
        or _SPANS_A_CUT.search("\n".join(backend.get_vocab()))
    ):
        return encode
    cached = _WordCache(encode, token_bytes).encode
    return cached if cached(_PROBE) == encode(_PROBE) else encode


def _keeps_words_apart(normalizer: normalizers.Normalizer | None) -> bool:
    if isinstance(normalizer, normalizers.Sequence):
        return all(_keeps_words_apart(normalizer[step]) for step in range(len(normalizer)))
    return normalizer is None or isinstance(normalizer, normalizers.NFC)


class _WordCache(dict[str, tuple[int, ...]]):
    """The ids of each word with a space before it."""

    def __init__(self, encode: Encode, token_bytes: TokenBytes) -> None:
        self._encode = encode
        self._encode_opening = lru_cache(_MOST_OPENINGS)(encode)
        self._token_bytes = token_bytes
        self._held_ids = 0

    def encode(self, text: str) -> list[int]:
        """Only for a long text may it be called from another thread."""
        if len(text) > SHORT_CHARS:
            return self._encode_in_parts(text)
        if self._held_ids >= _MOST_IDS:
            self.clear()
            self._held_ids = 0
        first, *words = _CUT.split(text)
        unknown = filterfalse(self.__contains__, words)
        new = [word for word in unknown if len(word) <= _LONGEST_WORD]
        if new and not self._learn(new):
            return self._encode(text)
        opening = self._encode_opening if len(first) <= _LONGEST_WORD else self._encode
        return [*opening(first), *chain.from_iterable(map(self.__getitem__, words))]

    def __missing__(self, word: str) -> tuple[int, ...]:
        return tuple(self._encode(" " + word))

    def _encode_in_parts(self, text: str) -> list[int]:
        ids, start = [], 0
        while cut := _CUT.search(text, start + _PART_CHARS):
            ids += self._encode(text[start : cut.start()])
            start = cut.start()
        return ids + self._encode(text[start:])

    def _learn(self, words: list[str]) -> bool:
        """In one call, which costs little more than one word's. False if they were normalized."""
        text = " " + " ".join(words)
        ids = tuple(self._encode(text))
        pieces = list(map(self._token_bytes, ids))
        if b"".join(pieces) != text.encode():
            return False
        index_at = dict(zip(accumulate(map(len, pieces), initial=0), count(), strict=False))
        offset = 0
        for word in words:
            start, offset = offset, offset + 1 + len(word.encode())
            self[word] = ids[index_at[start] : index_at[offset]]
        self._held_ids += len(ids)
        return True
