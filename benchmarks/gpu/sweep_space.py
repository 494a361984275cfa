"""The entries of a table of tilings: the candidates for each, and the cases that judge them."""

import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from benchmarks.gpu.sweep_cases import AttentionCase, Case, ExpertsCase, LinearCase
from engine_core.config.model import ModelConfig
from engine_core.ops.cuda import attention, experts, linear
from engine_core.ops.cuda.attention import AttentionTiling
from engine_core.ops.cuda.linear import ProductTiling

BITS = {"bf16": 16, "fp8": 8, "mxfp4": 4, "int4": 4, "e4m3": 8}


class Entry(NamedTuple):
    name: str
    cases: list[Case]
    candidates: list[AttentionTiling] | list[ProductTiling]
    # One more field, and values for it that are then tried on the best few candidates.
    refined: tuple[str, tuple[int, ...]]


def uneven_contexts(streams: int, median: int) -> list[int]:
    rng = random.Random(streams)
    return [max(int(median * rng.lognormvariate(0, 0.8)), 2) for _ in range(streams)]


def entries(dense: ModelConfig, mixture: ModelConfig, packed: ModelConfig) -> Iterator[Entry]:
    yield from _attention_entries(dense)
    yield from _attention_entries(packed)
    yield from _expert_entries(mixture, "bf16")
    yield from _expert_entries(packed, "mxfp4")
    yield from _expert_entries(mixture, "fp8")
    yield from _linear_entries([dense, mixture], "bf16")
    yield from _linear_entries([dense], "fp8")
    for form in ("int4", "e4m3"):
        yield from _expert_entries(mixture, form)
        yield from _linear_entries([dense], form)


def toy_entries(dense: ModelConfig, mixture: ModelConfig, _: ModelConfig) -> Iterator[Entry]:
    decode = AttentionCase("2 streams", dense, 1, spans=((20, 21),) * 2)
    name = attention.tiling_name("decode", dense.head_dim)
    yield Entry(name, [decode], [AttentionTiling(16, 16, 4, 2, 1)], ("programs", (4,)))
    tilings, lines = [ProductTiling(16, 32, 32, 4, 2)], ("prefetched", (1,))
    name = experts.tiling_name("bf16", True, load=0.5)
    yield Entry(name, [ExpertsCase("1 row", mixture, 1)], tilings, lines)
    name = linear.tiling_name("bf16", 1, 64)
    yield Entry(name, [LinearCase("1 row", dense, 1, shape=(64, 64))], tilings, lines)
    case = LinearCase("1 row", dense, 1, shape=(64, 64), form="int4")
    yield Entry(linear.tiling_name("int4", 1, 64), [case], [ProductTiling(16, 32, 64, 4, 2)], lines)


def _attention_entries(config: ModelConfig) -> Iterator[Entry]:
    batches = {f"{streams} x 1,024": [1024] * streams for streams in (1, 8, 64, 256)}
    batches |= {"72 uneven": uneven_contexts(72, 800), "32k among 127": [32768] + [256] * 127}
    yield Entry(
        attention.tiling_name("decode", config.head_dim),
        [
            AttentionCase(label, config, 8, spans=tuple((end - 1, end) for end in contexts))
            for label, contexts in batches.items()
        ],
        [
            AttentionTiling(16, keys, warps, stages, 8)
            for keys, warps, stages in product((32, 64, 128), (2, 4), (2, 3, 4))
        ],
        ("programs", (2, 4, 6, 12, 16)),
    )
    spans = {
        "4k": (0, 4096),
        "1k": (0, 1024),
        "2k on 30k": (30720, 32768),
        "32 on 32k": (32768, 32800),
    }
    tiles = (
        (128, 64, 8),
        (128, 128, 8),
        (128, 64, 4),
        (64, 64, 4),
        (64, 128, 4),
        (256, 64, 8),
        (128, 32, 4),
    )
    yield Entry(
        attention.tiling_name("prefill", config.head_dim),
        [AttentionCase(label, config, 2, spans=(span,)) for label, span in spans.items()],
        [AttentionTiling(*tile, stages, 1) for tile in tiles for stages in (2, 3)],
        ("programs", (2,)),
    )


def _expert_entries(config: ModelConfig, form: str) -> Iterator[Entry]:
    assert config.experts
    for load, tile_rows in zip(experts.LOADS, ([16], [16], [32], [64, 128], [128]), strict=True):
        rows = int(load * config.experts.count / config.experts.chosen)
        counts = [1, rows] if load < 1 else [rows // 4, rows] if load < 10 else [rows * 2 // 3]
        cases: list[Case] = [
            ExpertsCase(f"{count} rows", config, 8 if load < 10 else 2, rows=count, form=form)
            for count in counts
        ]
        if load < 50:
            tiles = _streaming_tiles(tile_rows[0], (32, 64, 128) if load < 1 else (64, 128), form)
        else:
            shapes = ((128, 4), (128, 8), (256, 8))
            tiles = [
                ProductTiling(rows, columns, depth, warps, stages)
                for rows, (columns, warps) in product(tile_rows, shapes)
                for depth, stages in ((64, 3), (64, 4), (128, 3))[:: 2 if form != "bf16" else 1]
            ]
        for gated in (True, False):
            lines = ("prefetched", (4, 16) if load < 10 and not gated else ())
            yield Entry(experts.tiling_name(form, gated, load), cases, tiles, lines)


def _linear_entries(configs: list[ModelConfig], form: str) -> Iterator[Entry]:
    for rows, tile_rows in ((4, 16), (32, 32), (64, 64)):
        by_name: dict[str, list[Case]] = defaultdict(list)
        for config in configs:
            hidden, dim, inner = config.hidden_size, config.head_dim, config.intermediate_size
            shapes = [
                ((config.heads + 2 * config.kv_heads) * dim, hidden, False, False),
                (hidden, config.heads * dim, False, True),
            ]
            if config.experts:
                shapes += [(config.experts.count, hidden, False, False)]
            else:
                shapes += [(2 * inner, hidden, True, False), (hidden, inner, False, True)]
            for outputs, inputs, gated, add in shapes:
                options = {"rows": rows, "form": form, "gated": gated, "add": add}
                case = LinearCase(
                    f"{outputs} x {inputs}", config, 12, shape=(outputs, inputs), **options
                )
                by_name[linear.tiling_name(form, rows, outputs)].append(case)
        for name, cases in by_name.items():
            outputs = cases[0].shape[0]
            columns = (16, 32) if outputs < 4096 else (32, 64) if outputs < 8192 else (64, 128)
            tiles = _streaming_tiles(tile_rows, columns, form)
            yield Entry(name, cases, tiles, ("prefetched", (4, 16)))


def _streaming_tiles(rows: int, widths: tuple[int, ...], form: str) -> list[ProductTiling]:
    """Lists tilings for products that are bound by memory, with 4 to 16 KiB in each stage."""
    return [
        ProductTiling(rows, columns, depth, 4, stages, prefetched=0)
        for columns, (kib, stages) in product(widths, ((4, 4), (8, 3), (8, 6), (16, 3), (16, 5)))
        if 64 <= (depth := kib * 8192 // BITS[form] // columns) <= 512
    ]
