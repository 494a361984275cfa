"""What sampling needs to know about tokens. The tokenizer is loaded when first asked for."""

import json
import re
import threading
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
from llguidance import LLTokenizer

from wire_protocol.errors import RequestError


class Vocabulary:
    def __init__(self, folder: Path, size: int, eos_token_ids: frozenset[int]) -> None:
        self.folder = folder
        self.size = size
        self.eos_token_ids = eos_token_ids
        self._tokenizer: LLTokenizer | None = None
        self._loading = threading.Lock()

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = self._load()
            return self._tokenizer

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.tokenize_str(text)

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The ids that llguidance treats as special: special tokens, and added ones like <this>."""
        tokenizer = self.tokenizer
        special = filter(tokenizer.is_special_token, range(self.size))
        return {tokenizer.decode_str([token]): token for token in special}

    def split_on_special(self, text: str) -> list[str]:
        """Returns plain text, perhaps empty, at the even places, and special tokens at the odd."""
        return self._special_pattern.split(text) if self.special_ids else [text]

    def bitmask(self, tokens: Iterable[int], allowed: bool = True) -> bytes:
        """Returns a grammar's kind of mask that allows only `tokens`, or else all but them."""
        bits = np.full(-(-self.size // 8) * 8, not allowed)
        bits[list(tokens)] = allowed
        return np.packbits(bits, bitorder="little").tobytes()

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def _load(self) -> LLTokenizer:
        try:
            definition = (self.folder / "tokenizer.json").read_text(encoding="utf-8").lstrip()
            eos = sorted(self.eos_token_ids) or None
            try:
                return LLTokenizer(definition, self.size, eos)
            except ValueError:
                return LLTokenizer(*_within_embedding(definition, self.size), eos)
        except OSError as error:
            raise RequestError("This request needs a model with a tokenizer.json.") from error
        except ValueError as error:
            raise RequestError(f"This request cannot use the model's tokenizer: {error}") from error


def _within_embedding(definition: str, size: int) -> tuple[str, int]:
    """Returns the tokenizer without added tokens that the model cannot draw, and its size.

    A grammar would otherwise insist on such a token where a literal spells it.
    """
    tokenizer = json.loads(definition)
    added = tokenizer.get("added_tokens") or []
    tokenizer["added_tokens"] = [token for token in added if token["id"] < size]
    return json.dumps(tokenizer), max(size, len(tokenizer.get("model", {}).get("vocab", ())))
