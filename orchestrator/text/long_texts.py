"""Tokenizes a long text in parts, where that gives the same ids.

The library holds the GIL while it hands over the ids of a call, which stalls every stream, and its
working memory is over a hundred times the size of the text.
"""

import re
from collections.abc import Callable
from functools import partial

import tokenizers
from tokenizers import normalizers

Encode = Callable[[str], list[int]]

# The space after one of these ends a word, and belongs to the next.
_WORD_END = "[A-Za-z.,]"
_CUT = re.compile(f" (?<={_WORD_END} )")
# A byte-level vocabulary spells a space as Ġ, but its added tokens are plain text.
_SPANS_A_CUT = re.compile(f"{_WORD_END}[Ġ ]")
_PROBE = "It's A b, c. 12345 d  e \n f \tg \u0301h é (i) 'll j \n\nk 日本 l. . m  "
_PART_CHARS = 16_384


def in_parts(encode: Encode, backend: tokenizers.Tokenizer) -> Encode:
    """Wraps a byte-level tokenizer's `encode`, unless a word's ids depend on its neighbours."""
    added = backend.get_added_tokens_decoder().values()
    if (
        any(token.lstrip or token.rstrip or token.single_word for token in added)
        or not _keeps_words_apart(backend.normalizer)
        or _SPANS_A_CUT.search("\n".join(backend.get_vocab()))
        or _encode_parts(encode, 1, _PROBE) != encode(_PROBE)
    ):
        return encode
    return partial(_encode_parts, encode, _PART_CHARS)


def _keeps_words_apart(normalizer: normalizers.Normalizer | None) -> bool:
    if isinstance(normalizer, normalizers.Sequence):
        return all(_keeps_words_apart(normalizer[step]) for step in range(len(normalizer)))
    return normalizer is None or isinstance(normalizer, normalizers.NFC)


def _encode_parts(encode: Encode, least_chars: int, text: str) -> list[int]:
    ids, start = [], 0
    while cut := _CUT.search(text, start + least_chars):
        ids += encode(text[start : cut.start()])
        start = cut.start()
    return ids + encode(text[start:])
