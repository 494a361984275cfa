"""One decoder for every supported family, over a backend's operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.layers.experts import ExpertLayer
from engine_core.loading.weights import Checkpoint
from engine_core.ops.interface import Buffers, Matrix, Ops, Plan, Projection, Segment
from engine_core.ops.transfers import upload_indices

EXACT_SHARE = 1 / 16  # of the layers, counted from the last, whose MLPs multiply floats


class Mlp(NamedTuple):
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    head_norms: Tensor | None
    sinks: Tensor | None
    output: Matrix
    mlp_norm: Tensor
    mlp: Mlp | ExpertLayer


class LogitsIndices(NamedTuple):
    """The rows whose final state is wanted, as indices and as a plan of their own."""

    rows: Tensor
    plan: Plan


class Fed(NamedTuple):
    """The tokens of some rows, which are on the device and which the host has not seen."""

    rows: Tensor
    tokens: Tensor


class Decoder:
    """One shard's slice of each layer. Only a leading shard can `embed`, and give `logits`."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops, process_groups: ProcessGroups
    ) -> None:
        self._config = process_groups.shard.narrow(config)
        self._ops = ops
        self._process_groups = process_groups
        self._leads = process_groups.shard.leads
        self._layers = [self._load_layer(config, checkpoint, i) for i in range(config.layers)]
        self._norm = ops.activations(checkpoint.take("model.norm.weight", config.hidden_size))
        if not self._leads:
            return

        shape = (config.vocab_size, config.hidden_size)
        name = "model.embed_tokens.weight"
        if config.tied_embeddings and name not in checkpoint and "lm_head.weight" in checkpoint:
            name = "lm_head.weight"  # safetensors keeps either name of a shared tensor
        embeddings = head = checkpoint.take(name, *shape)
        if not config.tied_embeddings or "lm_head.weight" in checkpoint:
            head = checkpoint.take("lm_head.weight", *shape)
        self._head = self._embeddings = ops.vocabulary(head)
        if head is not embeddings and not torch.equal(head, embeddings):
            self._embeddings = ops.vocabulary(embeddings)

    def embed(self, token_ids: list[int], fed: Fed | None = None) -> Tensor:
        if min(token_ids) < 0 or max(token_ids) >= self._config.vocab_size:
            raise IndexError("A token is outside the vocabulary.")
        ids = upload_indices(token_ids, self._norm.device)
        return self._ops.embed(self._embeddings, ids.index_copy_(0, *fed) if fed else ids)

    def tail_rows(self, segments: list[Segment], counts: list[int]) -> Tensor:
        """The indices of the last `counts[i]` rows of each segment i."""
        rows: list[int] = []
        end_row = 0
        for (_, start, end), count in zip(segments, counts, strict=True):
            end_row += end - start
            rows += range(end_row - count, end_row)
        return upload_indices(rows, self._norm.device)

    def logits_indices(
        self, segments: list[Segment], counts: list[int], rewinds: Tensor | None
    ) -> LogitsIndices:
        rows = self.tail_rows(segments, counts)
        logits_indices = [
            (table, end - count, end)
            for (table, _, end), count in zip(segments, counts, strict=True)
            if count
        ]
        own = None if rewinds is None else rewinds[rows]
        return LogitsIndices(rows, self._ops.plan(logits_indices, own) if logits_indices else None)

    def forward(
        self, x: Tensor, plan: Plan, rows: list[int], logits_indices: LogitsIndices | None = None
    ) -> Tensor:
        """Stores the KV of the embedded rows `x`, which it overwrites, and returns final states.

        `rows` is how many each rank that shares our experts has in this step.
        """
        config = self._config
        buffers = Buffers(
            x,
            normed=torch.empty_like(x),
            qkv=x.new_empty(len(x), (config.heads + 2 * config.kv_heads) * config.head_dim),
            # Rows that pad a graph attend to nothing. As zeros, they all choose the same experts.
            attended=x.new_zeros(len(x), config.heads * config.head_dim),
            gated=x.new_empty(len(x), config.intermediate_size),
        )
        self._run(self._store_every_layer, plan, buffers, rows)
        if logits_indices and len(rows) == 1:  # no other rank counts on our rows
            if not (count := len(logits_indices.rows)):
                return x[:0]
            x, normed, qkv, attended, gated = buffers
            buffers = Buffers(
                x[logits_indices.rows],
                normed[:count],
                qkv[logits_indices.rows],
                attended[:count],
                gated[:count],
            )
            plan, logits_indices = logits_indices.plan, None
        self._run(self._finish_pass, plan, buffers, rows)
        return buffers.normed[logits_indices.rows] if logits_indices else buffers.normed

    def serve_experts(self, nothing: Tensor, rows: list[int]) -> None:
        """An idle rank's part in the others' `forward`."""
        for layer in self._layers:
            if isinstance(layer.mlp, ExpertLayer):
                layer.mlp.add_to(nothing, nothing, rows)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(len(hidden), self._config.vocab_size)
        self._ops.linear(hidden, self._head, logits)
        return logits.float()

    def _run(
        self, part: Callable[..., None], plan: Plan, buffers: Buffers, rows: list[int]
    ) -> None:
        if (
            self._config.experts or self._process_groups.shard.count > 1
        ):  # which take more than kernels
            part(plan, buffers, rows)
        else:
            self._ops.repeat(part, plan, buffers)

    def _store_every_layer(self, plan: Plan, buffers: Buffers, rows: Sequence[int] = ()) -> None:
        """All of the pass that every row needs. It stops before the last layer's attention."""
        for index, layer in enumerate(self._layers):
            if index:
                self._finish_layer(index - 1, plan, buffers, rows)
            self._ops.rms_norm(buffers.x, layer.attention_norm, buffers.normed)
            self._ops.linear(buffers.normed, layer.qkv, buffers.qkv)
            self._ops.rotate_and_store(buffers.qkv, plan, index, layer.head_norms)

    def _finish_pass(self, plan: Plan, buffers: Buffers, rows: Sequence[int] = ()) -> None:
        self._finish_layer(len(self._layers) - 1, plan, buffers, rows)
        self._ops.rms_norm(buffers.x, self._norm, buffers.normed)

    def _finish_layer(self, index: int, plan: Plan, buffers: Buffers, rows: Sequence[int]) -> None:
        ops, layer = self._ops, self._layers[index]
        x, normed, qkv, attended, gated = buffers
        ops.attend(qkv, plan, index, attended, layer.sinks)
        self._add_product(attended, layer.output, x)
        ops.rms_norm(x, layer.mlp_norm, normed)
        if isinstance(layer.mlp, Mlp):
            ops.linear(normed, layer.mlp.gate_up, gated)
            self._add_product(gated, layer.mlp.down, x)
        else:
            layer.mlp.add_to(x, normed, rows)

    def _add_product(self, inputs: Tensor, matrix: Matrix, x: Tensor) -> None:
        # Only the leader keeps what `x` held, so that the sum counts it once.
        self._ops.linear(inputs, matrix, x, self._leads)
        self._process_groups.tp_all_reduce(x)

    def _load_layer(self, config: ModelConfig, checkpoint: Checkpoint, index: int) -> Layer:
        ops, shard, layer = self._ops, self._process_groups.shard, f"model.layers.{index}"
        hidden, dim, inner = config.hidden_size, config.head_dim, config.intermediate_size

        def norm(name: str, size: int) -> Tensor:
            return ops.activations(checkpoint.take(f"{layer}.{name}.weight", size))

        def own(count: int, width: int) -> slice:
            units = shard.of_rank(count)
            return slice(units.start * width, units.stop * width)

        def widening(name: str, count: int, width: int, biased: bool) -> Projection:
            weight, bias, *_ = checkpoint.projection(
                f"{layer}.{name}", count * width, hidden, biased
            )
            outputs = own(count, width)
            return Projection(weight[outputs], None if bias is None else bias[outputs])

        def narrowing(name: str, count: int, width: int, biased: bool) -> Projection:
            weight, bias, *_ = checkpoint.projection(
                f"{layer}.{name}", hidden, count * width, biased
            )
            return Projection(weight[:, own(count, width)], bias if shard.leads else None, weight)

        def mlp() -> Mlp | ExpertLayer:
            if config.experts and index in config.experts.layers:
                return ExpertLayer(config, checkpoint, layer, ops, self._process_groups)
            # The last layers cancel the first position's huge activation, which magnifies rounding.
            exact = not config.quantization and index + 1 > config.layers * (1 - EXACT_SHARE)
            gate_up = ops.gated_matrix(
                widening("mlp.gate_proj", inner, 1, config.mlp_bias),
                widening("mlp.up_proj", inner, 1, config.mlp_bias),
                exact,
            )
            down = narrowing("mlp.down_proj", inner, 1, config.mlp_bias)
            return Mlp(gate_up, ops.matrix(down, exact=exact))

        head_norms = sinks = None
        if config.sinks:
            sinks = checkpoint.take(f"{layer}.self_attn.sinks", config.heads)
            sinks = ops.activations(sinks[own(config.heads, 1)])
        if config.qk_norm:
            head_norms = torch.stack([norm(f"self_attn.{x}_norm", dim) for x in "qk"])
        return Layer(
            attention_norm=norm("input_layernorm", hidden),
            qkv=ops.matrix(
                widening("self_attn.q_proj", config.heads, dim, config.qkv_bias),
                widening("self_attn.k_proj", config.kv_heads, dim, config.qkv_bias),
                widening("self_attn.v_proj", config.kv_heads, dim, config.qkv_bias),
            ),
            head_norms=head_norms,
            sinks=sinks,
            output=ops.matrix(narrowing("self_attn.o_proj", config.heads, dim, config.output_bias)),
            mlp_norm=norm("post_attention_layernorm", hidden),
            mlp=mlp(),
        )
