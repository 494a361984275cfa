"""What all families share: the embeddings, a loop over the blocks, the last norm and the head."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.config.registry import FAMILIES
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.layers.block import Block, Norm
from engine_core.layers.experts import MixtureOfExperts
from engine_core.layers.layer_inputs import LayerInputEmbedding
from engine_core.layers.linear import LINEAR_METHODS, load_projection
from engine_core.layers.scope import Scope
from engine_core.loading.weights import Checkpoint
from engine_core.ops.interface import ForwardBatch, LogitsIndices, Metadata, Segment
from engine_core.ops.reference.backend import Ops
from engine_core.ops.transfers import upload_indices
from engine_core.quantization.base import Projection
from engine_core.quantization.layouts import is_quantized


class DeviceTokens(NamedTuple):
    """The tokens of some rows, which are on the device and which the host has not seen."""

    rows: Tensor
    tokens: Tensor


class Decoder:
    """One shard's slice of each layer. Only a leading shard can `embed`, and give `logits`."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops, process_groups: ProcessGroups
    ) -> None:
        self._config, self._ops, self._device = config, ops, ops.empty(0).device
        decoder_layer = import_module(FAMILIES[config.family].model).decoder_layer
        model = Scope(config, checkpoint, ops, process_groups, "model")
        layers = [
            decoder_layer(replace(model / f"layers.{i}", layer=i)) for i in range(config.layers)
        ]
        self._blocks: list[Block] = [block for layer in layers for block in layer]
        earlier = sum(map(len, layers[: config.last_storing_layer]))
        self._run_all = partial(_run_blocks, self._blocks)
        self._run_earlier = partial(_run_blocks, self._blocks[:earlier])
        self._last_blocks = self._blocks[earlier:]
        self._norm = Norm(model / "norm")
        if not process_groups.shard.leads:
            return

        self._layer_inputs = LayerInputEmbedding(model) if config.layer_input_size else None
        shape = (config.vocab_size, config.hidden_size)
        name = "model.embed_tokens.weight"
        if config.tied_embeddings and name not in checkpoint and "lm_head.weight" in checkpoint:
            name = "lm_head.weight"  # safetensors keeps either name of a shared tensor.
        method = LINEAR_METHODS[config.vocabulary_format]
        embeddings = Projection(checkpoint.take(name, *shape), method=method)
        self._head = self._embeddings = ops.matrix(embeddings, exact=True)
        has_head = "lm_head.weight" in checkpoint or is_quantized(checkpoint, "lm_head")
        if has_head or not config.tied_embeddings:
            scope = Scope(config, checkpoint, ops, process_groups, "lm_head")
            head = load_projection(scope, *shape, weight_format=config.vocabulary_format)
            if head.method != method or not torch.equal(head.weight, embeddings.weight):
                self._head = ops.matrix(head, exact=True)

    def embed(self, token_ids: list[int], on_device: DeviceTokens | None = None) -> Tensor:
        if min(token_ids) < 0 or max(token_ids) >= self._config.vocab_size:
            raise IndexError("A token is outside the vocabulary.")
        ids = upload_indices(token_ids, self._device)
        if on_device:
            ids.index_copy_(0, *on_device)
        x = self._ops.embed(self._embeddings, ids)
        if self._config.embedding_scale != 1:
            x *= self._config.embedding_scale
        return self._layer_inputs(ids, x) if self._layer_inputs else x

    def last_rows(self, segments: list[Segment], counts: list[int]) -> Tensor:
        """Returns the indices of the last `counts[i]` rows of each segment i."""
        rows: list[int] = []
        end_row = 0
        for (_, start, end), count in zip(segments, counts, strict=True):
            end_row += end - start
            rows += range(end_row - count, end_row)
        return upload_indices(rows, self._device)

    def logits_indices(
        self, segments: list[Segment], counts: list[int], rewinds: Tensor | None
    ) -> LogitsIndices:
        rows = self.last_rows(segments, counts)
        ends = [
            (table, end - count, end)
            for (table, _, end), count in zip(segments, counts, strict=True)
            if count
        ]
        own = None if rewinds is None else rewinds[rows]
        return LogitsIndices(rows, self._ops.plan(ends, own) if ends else None)

    def forward(
        self, x: Tensor, metadata: Metadata, dp_rows: list[int], wanted: LogitsIndices | None = None
    ) -> Tensor:
        """Stores the KV of the embedded rows `x`, which it may overwrite.

        Returns the final hidden states of the `wanted` rows, or else of all.
        """
        batch = self._batch(x, metadata, dp_rows)
        if wanted and len(dp_rows) == 1:  # No other rank counts on our rows, so we may drop some.
            self._ops.repeat(self._run_earlier, batch)
            batch.logits_indices = wanted
            _run_blocks(self._last_blocks, batch)
        else:
            self._ops.repeat(self._run_all, batch)
            batch.logits_indices = wanted
        if batch.logits_indices:
            batch.keep_logits_rows()
        hidden = torch.empty_like(batch.residual)
        if len(hidden):
            self._norm(batch.residual, hidden)
        return hidden

    def serve_experts(self, nothing: Tensor, dp_rows: list[int]) -> None:
        """Runs only the experts, for the other ranks of a step in which this rank has no rows."""
        batch = self._batch(nothing, None, dp_rows)
        for block in self._blocks:
            if isinstance(block.sublayer, MixtureOfExperts):
                block.sublayer(batch.residual, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(len(hidden), self._config.vocab_size)
        self._ops.linear(hidden, self._head, logits)
        logits, cap = logits.float(), self._config.logit_cap
        if (scale := self._config.logit_scale / (cap or 1)) != 1:
            logits *= scale
        return logits.tanh_().mul_(cap) if cap else logits

    def _batch(self, x: Tensor, metadata: Metadata, dp_rows: list[int]) -> ForwardBatch:
        config, layer_inputs = self._config, None
        if config.layer_input_size:
            x, layer_inputs = x[:, : config.hidden_size].contiguous(), x[:, config.hidden_size :]
        if config.input_scale != 1:
            x = x * config.input_scale
        return ForwardBatch(x, metadata, dp_rows, self._ops.scratch, layer_inputs)


def _run_blocks(blocks: list[Block], batch: ForwardBatch) -> None:
    for block in blocks:
        if batch.rows:  # The last attention layer may have dropped every row.
            block(batch)
