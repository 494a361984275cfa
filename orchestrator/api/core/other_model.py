"""What the dialects need to know of a model that another engine runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from engine_core.config.keys import overridden
from engine_core.loading.eos_token import tokenizer_eos_id
from engine_core.loading.model_files import read_json
from orchestrator.text.chat_template import read_settings
from wire_protocol.errors import StartupError

# A model with several parts keeps the config of its language model under one of these keys.
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")


class _Keys(msgspec.Struct):
    vocab_size: int = 0
    hidden_size: int = 0
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class OtherEngineModel:
    """Stands in for `ModelConfig`, which would refuse the keys that only another engine knows."""

    vocab_size: int
    hidden_size: int
    eos_token_ids: frozenset[int]
    # The engine reads images itself, from requests that pass through.
    vision: None = None
    input_hook: None = None
    max_positions: int = 0
    layer_input_size: int = 0

    @classmethod
    def load(cls, folder: Path, overrides: Mapping[str, Any] | None = None) -> Self:
        content = overridden(read_json(folder / "config.json"), overrides or {})
        for key in _TEXT_CONFIGS:
            if isinstance(nested := content.get(key), dict):
                content |= {name: value for name, value in nested.items() if value is not None}
        try:
            keys = msgspec.convert(content, _Keys)
            generation = msgspec.convert(read_settings(folder / "generation_config.json"), _Keys)
        except msgspec.ValidationError as error:
            raise StartupError(f"Cannot read the config in {folder}: {error}.") from error
        if keys.vocab_size < 1:
            raise StartupError(f"The config in {folder} has no vocab_size.")
        eos: set[int] = set()
        for ids in (keys.eos_token_id, generation.eos_token_id, tokenizer_eos_id(folder)):
            eos.update([ids] if isinstance(ids, int) else ids or ())
        return cls(keys.vocab_size, keys.hidden_size, frozenset(eos))
