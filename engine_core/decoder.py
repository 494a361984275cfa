"""One decoder for every supported family, over a backend's operations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine_core.model_config import ModelConfig
from engine_core.ops.interface import Matrix, Ops, Projection, Segment
from engine_core.weights import Checkpoint


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    head_norms: Tensor | None
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Decoder:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops) -> None:
        self._config = config
        self._ops = ops
        self._layers = [self._load_layer(checkpoint, index) for index in range(config.layers)]
        self._norm = ops.activations(checkpoint.take("model.norm.weight", config.hidden_size))

        shape = (config.vocab_size, config.hidden_size)
        embeddings = head = checkpoint.take("model.embed_tokens.weight", *shape)
        if not config.tied_embeddings or "lm_head.weight" in checkpoint:
            head = checkpoint.take("lm_head.weight", *shape)
        self._head = self._embeddings = ops.matrix(Projection(head))
        if head is not embeddings and not torch.equal(head, embeddings):
            self._embeddings = ops.matrix(Projection(embeddings))

    def embed(self, token_ids: list[int]) -> Tensor:
        return self._ops.embed(self._embeddings, token_ids)

    def forward(
        self, x: Tensor, segments: list[Segment], wanted: list[int]
    ) -> tuple[Tensor, set[int]]:
        """Stores the KV of the embedded rows `x`, which it overwrites.

        Returns the final hidden states of the last `wanted[i]` rows of each segment i, and the
        segments whose KV overflowed.
        """
        ops, config = self._ops, self._config
        plan = whole_plan = ops.plan(segments)
        normed = torch.empty_like(x)
        qkv = x.new_empty(len(x), (config.heads + 2 * config.kv_heads) * config.head_dim)
        attended = x.new_empty(len(x), config.heads * config.head_dim)
        gated = x.new_empty(len(x), config.intermediate_size)

        for index, layer in enumerate(self._layers):
            ops.rms_norm(x, layer.attention_norm, normed)
            ops.linear(normed, layer.qkv, qkv)
            ops.rotate_and_store(qkv, plan, index, layer.head_norms)
            if index == config.layers - 1 and sum(wanted) < len(x):
                # All the KV is stored, so only the wanted rows need the rest.
                rows, tails = _tails(segments, wanted)
                if not rows:
                    return x[:0], ops.overflowed(whole_plan)
                x, qkv, plan = x[rows], qkv[rows], ops.plan(tails)
                normed, attended, gated = (out[: len(rows)] for out in (normed, attended, gated))
            ops.attend(qkv, plan, index, attended)
            ops.linear(attended, layer.output, x, add=True)
            ops.rms_norm(x, layer.mlp_norm, normed)
            ops.linear(normed, layer.gate_up, gated)
            ops.linear(gated, layer.down, x, add=True)

        ops.rms_norm(x, self._norm, normed)
        return normed, ops.overflowed(whole_plan)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(len(hidden), self._config.vocab_size)
        self._ops.linear(hidden, self._head, logits)
        return logits.float()

    def _load_layer(self, checkpoint: Checkpoint, index: int) -> Layer:
        ops, config = self._ops, self._config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def norm(name: str, size: int) -> Tensor:
            return ops.activations(checkpoint.take(f"model.layers.{index}.{name}.weight", size))

        def projection(name: str, outputs: int, inputs: int, bias: bool) -> Projection:
            return checkpoint.projection(f"model.layers.{index}.{name}", outputs, inputs, bias)

        head_norms = None
        if config.qk_norm:
            head_norms = torch.stack([norm(f"self_attn.{x}_norm", config.head_dim) for x in "qk"])
        return Layer(
            attention_norm=norm("input_layernorm", hidden),
            qkv=ops.matrix(
                projection("self_attn.q_proj", queries, hidden, config.qkv_bias),
                projection("self_attn.k_proj", keys, hidden, config.qkv_bias),
                projection("self_attn.v_proj", keys, hidden, config.qkv_bias),
            ),
            head_norms=head_norms,
            output=ops.matrix(projection("self_attn.o_proj", hidden, queries, config.output_bias)),
            mlp_norm=norm("post_attention_layernorm", hidden),
            gate_up=ops.gated_matrix(
                projection("mlp.gate_proj", inner, hidden, config.mlp_bias),
                projection("mlp.up_proj", inner, hidden, config.mlp_bias),
            ),
            down=ops.matrix(projection("mlp.down_proj", hidden, inner, config.mlp_bias)),
        )


def _tails(segments: list[Segment], counts: list[int]) -> tuple[list[int], list[Segment]]:
    """The last `counts[i]` rows of each segment i, as indices and as segments."""
    rows: list[int] = []
    tails = []
    end_row = 0
    for (pages, start, end), count in zip(segments, counts, strict=True):
        end_row += end - start
        if count:
            rows += range(end_row - count, end_row)
            tails.append(Segment(pages, end - count, end))
    return rows, tails
