"""The model's tokenizer, and the exact bytes of its tokens."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from orchestrator.text.long_texts import Encode, in_parts
from wire_protocol.errors import StartupError

# A text of this size takes a millisecond or two. A longer one is tokenized in a thread.
_INLINE_CHARS = 4096
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Noncharacters, which Unicode sets aside for a program's own use. Inside a special token's text
# they stop it from matching, and the normalizer, which runs next, takes them out again.
_BREAK = "\ufdef\ufdd0\ufde7"
# An added token without any such character is a word or a run of spaces, and marks nothing.
_PUNCTUATION = re.compile(r"[^\w\s▁]")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


def _any_of(texts: Iterable[str]) -> str:
    """Builds a regex in the shape of a trie, so that a thousand texts cost no more than a few."""
    ordered = sorted(texts)
    if not ordered:
        return "(?!)"
    if not ordered[0]:
        return ""
    branches = (
        re.escape(first) + _any_of(text[1:] for text in group)
        for first, group in groupby(ordered, key=lambda text: text[0])
    )
    return f"(?:{'|'.join(branches)})"


def _broken(found: re.Match[str]) -> str:
    """Puts `_BREAK` after every character, since another token may begin with the last one."""
    return _BREAK.join(found[0]) + _BREAK


def _load(path: Path) -> tokenizers.Tokenizer:
    """Loads the tokenizer, and clears `normalized` on markers that normalizing does not change.

    A `normalized` token is matched after `_BREAK` is taken out, so `guard` could not escape it.
    """
    backend = tokenizers.Tokenizer.from_file(str(path))
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    late = {
        token.content
        for token in backend.get_added_tokens_decoder().values()
        if token.normalized
        and _PUNCTUATION.search(token.content)
        and normalize(token.content) == token.content
    }
    if not late:
        return backend
    definition = json.loads(path.read_bytes())
    for token in definition["added_tokens"]:
        token["normalized"] &= token["content"] not in late
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise StartupError(f"The model in {folder} has no tokenizer.json.")
        self._backend = _load(path)
        self._backend.no_truncation()
        self._backend.no_padding()

        added = self._backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        # A grammar's free text excludes these: llguidance counts any <added> token as special.
        self._control_ids = {
            text: id
            for text, id in self.added_ids.items()
            if id in self.special_ids or (text.startswith("<") and text.endswith(">"))
        }
        self.longest_token_chars = max(map(len, self._backend.get_vocab()))

        decoder = self._backend.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["a", "Ġa"]) == "a a"
        self._has_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"
        # SentencePiece spells a text's first word with a space, which its decoder takes off.
        self.pads_first_word = decoder is not None and decoder.decode(["▁a"]) == "a"
        self.token_bytes = cache(self._token_bytes)
        self.whole_text = cache(self._whole_text)

        self._encode: Encode = self._ask_backend
        if self._is_byte_level:
            self._encode = in_parts(self._encode, self._backend)
        steps = [normalizers.Replace(_BREAK, ""), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        # Learn which ids `add_special_tokens` puts around a text.
        framed = self._backend.encode("a")
        own = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None] or [0]
        self._opening, self._closing = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        is_short = len(text) <= _INLINE_CHARS
        ids = self._encode(text) if is_short else await asyncio.to_thread(self._encode, text)
        return self._opening + ids + self._closing if add_special_tokens else ids

    def guard(self, template_text: str = "") -> Callable[[str], str]:
        """Returns a function that escapes a text, so that `encode` finds no marker in it.

        The markers are the special tokens, and the other added ones that `template_text` spells.
        """
        markers = (
            text
            for text, id in self.added_ids.items()
            if id in self.special_ids or (_PUNCTUATION.search(text) and text in template_text)
        )
        return partial(re.compile(_any_of(markers)).sub, _broken)

    def control_ids_in(self, text: str) -> dict[str, int]:
        return {token: id for token, id in self._control_ids.items() if token in text}

    def special_ids_but(self, shown: Iterable[str]) -> frozenset[int]:
        return self.special_ids.difference(map(self.added_ids.get, shown))

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text with its special tokens, and releases the GIL meanwhile."""
        return self._backend.decode_batch([ids], skip_special_tokens=False)[0]

    def piece(self, token_id: int) -> str:
        """Returns a token as the vocabulary spells it, or "" if its id only pads the embedding."""
        return self._backend.id_to_token(token_id) or ""

    def token_text(self, token_id: int) -> str:
        """Returns one token's text. Part of a character takes OpenAI's form, `bytes:\\xe2`."""
        if (text := self.whole_text(token_id)) is not None:
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token_id))

    def _whole_text(self, token_id: int) -> str | None:
        """Returns a token's text, or None if it has only part of a character."""
        try:
            return self.token_bytes(token_id).decode()
        except UnicodeDecodeError:
            return None

    def _ask_backend(self, text: str) -> list[int]:
        """Unlike the backend's `encode`, its batch call skips the offsets and releases the GIL."""
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return encoding.ids

    def _token_bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id)
        if self._has_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if piece in self.added_ids and (self._is_byte_level or token_id in self.special_ids):
            return piece.encode()
        if self._is_byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        # Decoders trim the space before a first token, so see what a second one adds.
        first = self._backend.decode([token_id])
        return self._backend.decode([token_id, token_id])[len(first) :].encode()
