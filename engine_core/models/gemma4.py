"""Gemma 4 is Gemma 3 with a scale for each layer. Some have experts, some per-layer inputs."""

from torch import Tensor

from engine_core.layers.block import Block, Norm, SandwichBlock
from engine_core.layers.experts import MixtureOfExperts, load_stacked_experts
from engine_core.layers.layer_inputs import LayerInputGate
from engine_core.layers.mlp import GatedMlp
from engine_core.layers.scope import Scope
from engine_core.models import gemma3
from engine_core.ops.interface import ForwardBatch


def decoder_layer(layer: Scope) -> list[Block]:
    config, scale = layer.config, float(layer.take("layer_scalar", 1))
    mlp_scale = 1.0 if config.layer_input_size else scale  # The layer's last block applies it.
    blocks = [gemma3.attention_block(layer)]
    if config.experts:
        after = layer / "post_feedforward_layernorm"
        blocks.append(SandwichBlock(None, _ExpertsBesideMlp(layer), after, mlp_scale))
    else:
        blocks.append(gemma3.mlp_block(layer, mlp_scale))
    if config.layer_input_size:
        after = layer / "post_per_layer_input_norm"
        blocks.append(SandwichBlock(None, LayerInputGate(layer), after, scale))
    return blocks


class _ExpertsBesideMlp(MixtureOfExperts):
    """The router, the experts and the MLP each norm the residual stream in their own way."""

    def __init__(self, layer: Scope) -> None:
        assert layer.config.experts
        experts = load_stacked_experts(layer, "experts.gate_up_proj", "experts.down_proj")
        scales = layer.take("router.per_expert_scale", len(experts))
        super().__init__(layer / "router.proj", experts, scales=scales)
        hidden = layer.config.hidden_size
        self._router_norm = layer.ops.floats(layer.take("router.scale", hidden)) * hidden**-0.5
        self._mlp = GatedMlp(layer / "mlp")
        self._before_mlp = Norm(layer / "pre_feedforward_layernorm")
        self._after_mlp = Norm(layer / "post_feedforward_layernorm_1")
        self._before_experts = Norm(layer / "pre_feedforward_layernorm_2")
        self._after_experts = Norm(layer / "post_feedforward_layernorm_2")

    def __call__(self, x: Tensor, batch: ForwardBatch, into: str | None = None) -> None:
        super().__call__(x, batch, "mixed")
        if len(x):
            self._mlp(self._before_mlp(x, batch.output("normed")), batch, "dense")
            out = self._after_mlp(batch.output("dense"), batch.output(into), kept=float(not into))
            self._after_experts(batch.output("mixed"), out, kept=1.0)

    def _mix(self, x: Tensor, out: Tensor, add: bool) -> None:
        normed = self._ops.scratch("experts' input", *x.shape)
        self._ops.rms_norm(x, self._router_norm, normed)
        scores = self._ops.scores(normed, self._router)
        self._ops.mix(self._before_experts(x, normed), scores, self._experts, out, add)
