"""The operations of `Ops` on a GPU. They only launch work, and never wait for it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import ModelConfig
from engine_core.ops.cuda import fp8, rowwise
from engine_core.ops.cuda.attention import Attention, Tile
from engine_core.ops.cuda.experts import StackedExperts, mix_experts
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.interface import Buffers, Expert, Projection, Segment
from engine_core.rope import Rotations
from wire_protocol.costs import GPU_CHUNK_TOKENS
from wire_protocol.errors import StartupError


class CudaMatrix(NamedTuple):
    weight: Tensor | fp8.Fp8Weight
    bias: Tensor | None
    gated: bool = False


class CudaPlan(NamedTuple):
    places: Tensor  # [rows, 2]: each row's position, and the slot that its KV goes to
    decode_tiles: Tensor
    prefill_tiles: Tensor
    page_table: Tensor


class CudaOps:
    chunk_tokens = GPU_CHUNK_TOKENS

    def __init__(self, config: ModelConfig, pool: GpuKvPool) -> None:
        self._config = config
        self.pool = pool
        self._gpu = gpu = pool.gpu
        if config.quantization and not gpu.has_fp8:
            raise StartupError(
                "--quantization fp8 needs an Ada or Hopper GPU, or a later one. Leave it out."
            )
        rotations = Rotations(config.rope, config.head_dim)
        self._rope = rotations.frequencies.to(gpu.device), rotations.magnitude
        self._attention = Attention(config.heads, config.kv_heads, config.head_dim, gpu.processors)

    def matrix(self, *parts: Projection, exact: bool = False) -> CudaMatrix:
        biases = [part.bias for part in parts if part.bias is not None]
        bias = self._joined(biases) if biases else None
        if self._config.quantization and not exact:
            return CudaMatrix(fp8.round_weight(parts, self._gpu.device), bias)
        return CudaMatrix(self._joined([part.weight for part in parts]), bias)

    def gated_matrix(self, gate: Projection, up: Projection, exact: bool = False) -> CudaMatrix:
        return self.matrix(gate, up, exact=exact)._replace(gated=True)

    def vocabulary(self, weight: Tensor) -> CudaMatrix:
        return self.matrix(Projection(weight), exact=True)

    def experts(self, experts: list[Expert]) -> StackedExperts:
        gate_up = self._joined([part.weight for each in experts for part in (each.gate, each.up)])
        down = self._joined([each.down.weight for each in experts])
        return StackedExperts(*(x.unflatten(0, (len(experts), -1)) for x in (gate_up, down)))

    def activations(self, values: Tensor) -> Tensor:
        return self._joined([values])

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._gpu.dtype, device=self._gpu.device)

    def indices(self, values: list[int]) -> Tensor:
        return self._gpu.upload(np.array(values, np.int64))

    def step(self, threads: int) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self) -> None:
        self._gpu.wait()

    def plan(self, segments: list[Segment], scratch: bool = False) -> CudaPlan:
        """With `scratch`, row i keeps its KV in scratch slot i, and needs no page for it."""
        places: list[tuple[int, int]] = []
        decode_tiles: list[Tile] = []
        prefill_tiles: list[Tile] = []
        tables: list[int] = []
        size = self._attention.tile_tokens
        for segment in segments:
            pages, start, end = segment
            row = len(places)
            if end - start == 1:
                decode_tiles.append(Tile(row, start, 1, len(tables)))
            else:
                prefill_tiles += [
                    Tile(row + first - start, first, min(size, end - first), len(tables))
                    for first in range(start, end, size)
                ]
            if scratch:
                places.append((start, self.pool.first_scratch_slot + row))
            else:
                places += [(position, segment.slot(position)) for position in range(start, end)]
            tables += pages[: -(-end // PAGE_TOKENS)]
        page_table = np.array(tables, np.int32)
        # The kernels check no bounds, and a stray access would end the process.
        if tables and (page_table.min() < 0 or page_table.max() >= self.pool.pages):
            raise IndexError("A sequence names a page outside the pool.")
        prefill_tiles.sort(key=lambda tile: -tile.position)  # the longest start first
        return CudaPlan(
            self._table(places, 2),
            self._table(decode_tiles, len(Tile._fields)),
            self._table(prefill_tiles, len(Tile._fields)),
            self._gpu.upload(page_table),
        )

    def repeat(
        self, work: Callable[[CudaPlan, Buffers], None], plan: CudaPlan, buffers: Buffers
    ) -> None:
        work(plan, buffers)  # `DecodeGraphs` replays whole steps instead

    def embed(self, table: CudaMatrix, token_ids: list[int]) -> Tensor:
        assert isinstance(table.weight, Tensor)
        if min(token_ids) < 0 or max(token_ids) >= len(table.weight):
            raise IndexError("A token is outside the vocabulary.")
        return table.weight.index_select(0, self.indices(token_ids))

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        rowwise.rms_norm(x, weight, out, self._config.norm_eps)

    def linear(self, x: Tensor, matrix: CudaMatrix, out: Tensor, add: bool = False) -> None:
        weight, bias, gated = matrix
        if isinstance(weight, fp8.Fp8Weight):
            product = fp8.product(x, weight)
            if bias is not None:
                product += bias
            if gated:
                rowwise.silu_gate(product, out)
            elif add:
                out += product
            else:
                out.copy_(product)
        elif gated:
            rowwise.silu_gate(torch.nn.functional.linear(x, weight, bias), out)
        elif add:
            out.addmm_(x, weight.T)
            if bias is not None:
                out += bias
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)

    def mix(self, x: Tensor, experts: StackedExperts, chosen: Tensor, weights: Tensor) -> Tensor:
        return mix_experts(x, experts, chosen, weights)

    def rotate_and_store(
        self, qkv: Tensor, plan: CudaPlan, layer: int, head_norms: Tensor | None
    ) -> None:
        pages, eps = self.pool.tensor[:, :, layer], self._config.norm_eps
        rowwise.rotate_and_store(qkv, plan.places, pages, *self._rope, head_norms, eps)

    def attend(self, qkv: Tensor, plan: CudaPlan, layer: int, out: Tensor) -> None:
        pages, window = self.pool.tensor[:, :, layer], self._config.windows[layer]
        for tiles, newest in ((plan.prefill_tiles, None), (plan.decode_tiles, plan.places)):
            if len(tiles):
                self._attention(qkv, pages, plan.page_table, tiles, newest, window, out)

    def overflowed(self, plan: CudaPlan) -> set[int]:
        return set()  # the pool's type is that of the activations

    def _joined(self, parts: list[Tensor]) -> Tensor:
        joined = self.empty(sum(map(len, parts)), *parts[0].shape[1:])
        for target, part in zip(joined.split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        return joined

    def _table(self, rows: Iterable[tuple[int, ...]], width: int) -> Tensor:
        return self._gpu.upload(np.fromiter(chain.from_iterable(rows), np.int32).reshape(-1, width))
