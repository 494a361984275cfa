"""The KV that one request moves and holds in models with sliding windows, beside every page of it.

python -m benchmarks.windows

Each model has a published one's layers, KV heads and windows. The rest is tiny and random.
"""

import contextlib
import io
import random
import tempfile
from pathlib import Path
from typing import Any

from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import group_layers, page_bytes_per_token
from engine_core.config.model import ModelConfig
from tests.support.observed import samples
from tests.support.server import serve
from tests.support.streams import Stream
from tests.support.tiny_models import VOCAB_SIZE, make_tiny_model

PROMPT_TOKENS, POOL_TOKENS, MIB = 4096, 8192, 1 << 20
COMMON = {"max_position_embeddings": 131072, "num_attention_heads": 8, "num_key_value_heads": 8}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt-oss-120b": ("gpt_oss", {"num_hidden_layers": 36, "head_dim": 64, "sliding_window": 128}),
    "Gemma-4-26B": (
        "gemma4_unified_text",
        {
            "num_hidden_layers": 30,
            "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
            "head_dim": 256,
            "sliding_window": 1024,
            "attention_k_eq_v": True,
            "global_head_dim": 512,
            "num_global_key_value_heads": 2,
            "num_kv_shared_layers": 0,
        },
    ),
}


def measure(folder: Path) -> str:
    options = "--disaggregate", "always", "--kv-cache-tokens", POOL_TOKENS
    with contextlib.redirect_stdout(io.StringIO()), serve(folder, *options) as server:
        prompt = random.choices(range(3, VOCAB_SIZE), k=PROMPT_TOKENS)
        params = {"max_new_tokens": 999, "ignore_eos": True}
        stream = Stream(server.url, {"input_ids": prompt, "sampling_params": params})
        stream.wait_for(4)
        held = next(w["pages"]["held"] for w in server.workers() if w["role"] == "decode")
        stream.hang_up()
        server.wait_idle()
        metrics = samples(server.get("/metrics").encode())
        longest = server.get("/v1/models")["data"][0]["max_model_len"]
    moved = sum(v for key, v in metrics.items() if key[0] == "twinpool_handoff_bytes_total")
    config = ModelConfig.load(folder)
    page_bytes = PAGE_TOKENS * page_bytes_per_token(group_layers(config.cache_specs), 1)
    sizes = PROMPT_TOKENS * config.kv_bytes_per_token, moved, held * page_bytes
    return " | ".join([*(f"{size / MIB:.1f}" for size in sizes), f"{held:,}", f"{longest:,}"])


def main() -> None:
    print(f"A prompt of {PROMPT_TOKENS:,} tokens, with --kv-cache-tokens {POOL_TOKENS}. In MiB:\n")
    print("| Shape | Every page | Handoff | Held by decode | In pages | Longest sequence |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (family, keys) in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            model = make_tiny_model(family, Path(folder), **COMMON, **keys)
            print(f"| {name} | {measure(model)} |", flush=True)


if __name__ == "__main__":
    main()
