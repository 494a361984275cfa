"""Turns tokens into text as they arrive."""

import codecs

from orchestrator.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back an incomplete character, and nothing else.

    It works on bytes because the `DecodeStream` of `tokenizers` cannot be flushed, and takes
    quadratic time over a run of invalid bytes, which a `logit_bias` can ask for.
    """

    def __init__(
        self, tokenizer: Tokenizer, hidden_ids: frozenset[int] = frozenset(), spaced: bool = False
    ) -> None:
        """If `spaced`, a space goes between special tokens that follow each other."""
        self._token_bytes = tokenizer.token_bytes
        self._whole_text = tokenizer.whole_text
        self._hidden_ids = hidden_ids
        self._spaced_ids = tokenizer.special_ids if spaced else frozenset()
        self._after_spaced = False
        self._incomplete = b""

    def feed(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        if not self._incomplete and not self._spaced_ids and (text := self._whole_text(token_id)):
            return text
        raw = self._incomplete + self._token_bytes(token_id)
        if self._spaced_ids:
            is_spaced = token_id in self._spaced_ids
            if is_spaced and self._after_spaced:
                raw = b" " + raw
            self._after_spaced = is_spaced
        text, used = codecs.utf_8_decode(raw, "replace", False)
        self._incomplete = raw[used:]
        return text

    def flush(self) -> str:
        """Returns a replacement character if the output ended inside a character."""
        raw, self._incomplete = self._incomplete, b""
        return raw.decode(errors="replace")
