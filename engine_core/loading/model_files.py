"""Finds a model's files, in a folder or on the Hugging Face hub. Free of torch."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from wire_protocol.errors import StartupError

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
SMALL_FILES = [
    ADAPTER_CONFIG,
    MODELOPT_CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
]
# A model with towers keeps its decoder one level down, and checkpoints differ on where.
DECODER_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.": "model.",
    "language_model.": "",
}
DOWNLOADS_AT_ONCE = 8
DEFAULT_REVISION = "main"
_INSTEAD_OF_GGUF = (
    "That is llama.cpp's format, and Twinpool reads safetensors. Serve the model that it was made "
    "from, or one in AWQ, GPTQ, FP8 or compressed-tensors."
)


def fetch_model(name: str, weights: bool = True, revision: str | None = None) -> Path:
    """Returns the folder of the model `name`, and downloads it unless this machine has it."""
    folder = Path(name).expanduser()
    if name.lower().endswith(".gguf") and not folder.is_dir():
        raise StartupError(f"The model {name} is a GGUF file. {_INSTEAD_OF_GGUF}")
    if not folder.is_dir():
        if folder.exists():
            raise StartupError(f"The model {name} is a file. Give the folder with its config.json.")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"The model folder {name} does not exist.")
        folder = _snapshot(name, weights, revision or DEFAULT_REVISION)
    elif revision:
        raise StartupError(f"The model {name} is a folder, so it has no revision {revision}.")
    if missing := _missing_file(folder, weights):
        _refuse_other_kinds(name, folder)
        raise StartupError(f"The model {name} has no {missing}.")
    return folder.resolve()


def commit_of(name: str, folder: Path) -> str | None:
    """Returns a hub model's commit, which names its `folder`, or None for a local model."""
    return None if Path(name).expanduser().is_dir() else folder.name


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [folder / WEIGHTS_FILE]
    return [folder / shard for shard in _shards(folder / WEIGHTS_INDEX)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def _refuse_other_kinds(name: str, folder: Path | None) -> None:
    """Explains a model that lacks our files. The hub's files are not listed, so its name counts."""
    if folder and (folder / ADAPTER_CONFIG).is_file():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "a base model"
        raise StartupError(
            f"The model {name} is an adapter, such as a LoRA, for {base}. Twinpool serves whole "
            "models: merge it with PEFT's `merge_and_unload`, and serve the saved result."
        )
    if "gguf" in Path(name).name.lower() or (folder and any(folder.glob("*.gguf"))):
        raise StartupError(f"The model {name} holds GGUF files. {_INSTEAD_OF_GGUF}")


def _missing_file(folder: Path, weights: bool) -> str | None:
    needed = [folder / "config.json", *(weight_files(folder) if weights else [])]
    return next((path.name for path in needed if not path.is_file()), None)


def _snapshot(name: str, weights: bool, revision: str) -> Path:
    # The hub's client reads this as it is imported, which a local folder has no need to wait for.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, snapshot_download

    wanted = f"the model {name}" + ("" if revision == DEFAULT_REVISION else f" at {revision}")
    try:
        cached = Path(
            snapshot_download(
                name, revision=revision, allow_patterns=SMALL_FILES, local_files_only=True
            )
        )
        if not (missing := _missing_file(cached, weights)):
            return cached
        wanted = f"{missing} of {wanted}"
    except (OSError, errors.HFValidationError):
        pass  # It is not cached. A bad name is reported below.
    try:
        return _download(name, weights, revision)
    except StartupError:
        raise
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"The model {name} has no branch, tag or commit {revision}.") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"The model {name} is gated: accept its terms on the hub and set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"The model {name} is neither a folder nor on the hub (a private one needs HF_TOKEN)."
        ) from error
    except Exception as error:  # The client also lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"Cannot download {wanted}: {cause}") from error


def _download(name: str, weights: bool, revision: str) -> Path:
    """Asks for each file by name, as transformers does, since not every mirror lists them."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    commit = revision

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, revision=commit))
        except errors.EntryNotFoundError as error:
            # A mirror's plain 404 is reported as the cause, like a failure to connect.
            failure = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            if isinstance(failure, errors.HfHubHTTPError) and failure.response.status_code == 404:
                return None
            raise

    try:
        url = hf_hub_url(name, "config.json", revision=revision)
        commit = get_hf_file_metadata(url).commit_hash or revision
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 404:
            adapter = fetch(ADAPTER_CONFIG)
            _refuse_other_kinds(name, adapter and adapter.parent)
        raise
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(fetch, SMALL_FILES))
        if weights and not fetch(WEIGHTS_FILE) and (index := fetch(WEIGHTS_INDEX)):
            list(threads.map(fetch, _shards(index)))
    # This comes last, so that a download which was cut short does not count as cached.
    folder = Path(hf_hub_download(name, "config.json", revision=commit)).parent
    if revision != commit:
        # The client would note this only by asking for the branch again, which may have moved.
        ref = folder.parents[1] / "refs" / revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)
    return folder


def _shards(index: Path) -> list[str]:
    return sorted(set(read_json(index).get("weight_map", {}).values()))
