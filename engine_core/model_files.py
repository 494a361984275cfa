"""Finds a model's files, in a folder or on the Hugging Face hub. Free of torch."""

import json
import os
from pathlib import Path
from typing import Any

from wire_protocol.errors import StartupError

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
WEIGHT_FILES = [WEIGHTS_FILE, WEIGHTS_INDEX, "model-*.safetensors"]


def fetch_model(name: str, weights: bool = True) -> Path:
    """The folder of the model `name`, which is downloaded unless it is already on this machine."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"The model folder {name} does not exist.")
        folder = _snapshot(name, weights)
    if missing := _missing_file(folder, weights):
        raise StartupError(f"The model {name} has no {missing}.")
    return folder.resolve()


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [folder / WEIGHTS_FILE]
    shards = read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values()
    return [folder / shard for shard in sorted(set(shards))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def _missing_file(folder: Path, weights: bool) -> str | None:
    needed = [folder / "config.json", *(weight_files(folder) if weights else [])]
    return next((path.name for path in needed if not path.is_file()), None)


def _snapshot(name: str, weights: bool) -> Path:
    # The hub's client reads this as it is imported, which a local folder has no need to wait for.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, snapshot_download

    def download(offline: bool) -> Path:
        patterns = SMALL_FILES + (WEIGHT_FILES if weights else [])
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=offline))

    try:
        cached = download(offline=True)
        if not _missing_file(cached, weights):
            return cached
    except (OSError, errors.HFValidationError):
        pass  # not cached; a bad name is reported below
    try:
        return download(offline=False)
    except errors.GatedRepoError as error:
        raise StartupError(
            f"The model {name} is gated: accept its terms on the hub and set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"The model {name} is neither a folder nor on the hub (a private one needs HF_TOKEN)."
        ) from error
    except Exception as error:  # the client also lets its HTTP library's errors through
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"Cannot download the model {name}: {cause}") from error
