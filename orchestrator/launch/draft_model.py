"""Checks that `--draft-model` can draft for the model, before any weights are downloaded."""

from pathlib import Path

from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import read_json
from orchestrator.launch.downloads import fetch
from wire_protocol.config.settings import EngineOptions
from wire_protocol.errors import StartupError


async def read_draft(
    settings: EngineOptions, target_folder: Path, target: ModelConfig
) -> ModelConfig | None:
    if not settings.draft_model:
        return None
    folder = await fetch(settings.draft_model, weights=False, revision=settings.draft_revision)
    draft = ModelConfig.load(folder)
    if target.input_hook or draft.input_hook:
        raise StartupError("--draft-model does not work with a model that has an input hook.")
    if _vocabulary(folder) != _vocabulary(target_folder):
        raise StartupError(
            "--draft-model has another vocabulary than the model. Use one of the same family."
        )
    return draft


def _vocabulary(folder: Path) -> object:
    """Reads the vocabulary without added tokens, in which a family's models often differ."""
    return read_json(folder / "tokenizer.json").get("model", {}).get("vocab")
