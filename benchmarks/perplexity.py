"""What `--quantization` does to a model's predictions: `python -m benchmarks.perplexity`.

The text is the start of each long topic of Python's built-in help, so it needs no download.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.distributed.sharding import Shard
from engine_core.kv_cache.kv_pool import HostKvPool
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.loading.model_files import fetch_model, weight_files
from engine_core.loading.weights import Checkpoint
from engine_core.models.decoder import Decoder
from engine_core.ops.cpu.backend import CpuOps
from engine_core.ops.interface import Matrix
from engine_core.ops.reference.backend import Ops, operation
from engine_core.quantization.base import Projection
from engine_core.quantization.rounded import FP8
from engine_core.runner.engine import Engine

PASSAGE_TOKENS = 512
PAGES = PASSAGE_TOKENS // PAGE_TOKENS


class EmulatedFp8(CpuOps):
    """Rounds the same weights and inputs as a GPU does, but its other activations stay in fp32."""

    @operation
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        if getattr(matrix, "method", None) is FP8:
            x = FP8.dequantize(FP8.quantize(Projection(x), slice(None)))
        super().linear(x, matrix, out, add)


@dataclass
class Variant:
    name: str
    ops: Ops
    decoder: Decoder
    # Sums over tokens. The last two compare it with the unquantized model.
    surprise: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def logprobs(self, tokens: list[int], threads: int) -> Tensor:
        with self.ops.step(threads):
            self.ops.write_tables([TableWrite(0, 0, [*range(PAGES)])])
            metadata = self.ops.plan([(0, 0, len(tokens))])
            hidden = self.decoder.forward(self.decoder.embed(tokens), metadata, [len(tokens)])
            return self.decoder.logits(hidden).log_softmax(1)


def load_variants(folder: Path, device: str) -> list[Variant]:
    variants = []
    for quantization in (None, "int8" if device == "cpu" else "fp8"):
        engine = Engine(
            folder, ModelConfig.load(folder, quantization), PAGES, device, gpu_share=None
        )
        variants.append(Variant(quantization or "None", engine.ops, engine.decoder))
    config = ModelConfig.load(folder, "fp8")
    if device == "cpu" and not config.experts:
        ops = EmulatedFp8(config, HostKvPool(config.cache_specs, PAGES))
        checkpoint = Checkpoint(weight_files(folder), config.unused_tensors)
        decoder = Decoder(config, checkpoint, ops, ProcessGroups(Shard()))
        variants.append(Variant("fp8, emulated", ops, decoder))
    return variants


def passages(folder: Path) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoded = (tokenizer.encode(topics[name]).ids for name in sorted(topics))
    return [ids[: PASSAGE_TOKENS + 1] for ids in encoded if len(ids) > PASSAGE_TOKENS]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    folder = fetch_model(args.model)
    variants, text = load_variants(folder, args.device), passages(folder)[: args.passages]

    for ids in text:
        tables = [variant.logprobs(ids[:-1], args.threads) for variant in variants]
        plain = tables[0]
        for variant, table in zip(variants, tables, strict=True):
            variant.surprise -= float(table[range(PASSAGE_TOKENS), ids[1:]].sum())
            variant.divergence += float((plain.exp() * (plain - table)).sum())
            variant.agreements += int((table.argmax(1) == plain.argmax(1)).sum())

    count = len(text) * PASSAGE_TOKENS
    print(f"{args.model}, over {count:,} tokens\n")
    print("| Quantization | Perplexity | Change | KL divergence | Same top token |")
    print("|---|--:|--:|--:|--:|")
    for variant in variants:
        change = math.expm1((variant.surprise - variants[0].surprise) / count)
        print(
            f"| {variant.name} | {math.exp(variant.surprise / count):.3f} | {change:+.2%} "
            f"| {variant.divergence / count:.4f} | {variant.agreements / count:.1%} |"
        )


if __name__ == "__main__":
    main()
