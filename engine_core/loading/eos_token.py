"""Finds the id of a tokenizer's `eos_token` without loading the tokenizer, which is slow."""

from pathlib import Path
from typing import Any

import msgspec

from engine_core.loading.model_files import read_json
from wire_protocol.errors import StartupError


class _AddedToken(msgspec.Struct):
    content: str
    id: int = 0


class _TokenizerConfig(msgspec.Struct):
    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] | None = None


class _TokenizerModel(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw(b"{}")


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_AddedToken] = []
    model: _TokenizerModel = msgspec.field(default_factory=_TokenizerModel)


def tokenizer_eos_id(folder: Path) -> int | None:
    content: dict[str, Any] = {}
    for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        content |= read_json(path) if path.exists() else {}
    try:
        settings = msgspec.convert(content, _TokenizerConfig, str_keys=True)
        eos = settings.eos_token
        if not (text := eos.content if isinstance(eos, _AddedToken) else eos):
            return None
        for token_id, token in (settings.added_tokens_decoder or {}).items():
            if token.content == text:
                return token_id
        return _look_up(text, folder / "tokenizer.json")
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"Cannot read the tokenizer in {folder}: {error}") from error


def _look_up(text: str, path: Path) -> int | None:
    if not path.exists():
        return None
    tokenizer = msgspec.json.decode(path.read_bytes(), type=_Tokenizer)
    for token in tokenizer.added_tokens:
        if token.content == text:
            return token.id
    vocab = msgspec.json.decode(
        tokenizer.model.vocab, type=dict[str, int] | list[tuple[str, float]]
    )
    if isinstance(vocab, list):  # A Unigram model lists its pieces with their scores.
        vocab = {piece: token_id for token_id, (piece, _) in enumerate(vocab)}
    found: int | None = vocab.get(text)
    return found
