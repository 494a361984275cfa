"""Qwen3-MoE is Qwen3 with a mixture of experts in the layers that its config lists."""

from engine_core.layers.block import Block
from engine_core.layers.experts import MixtureOfExperts, load_experts
from engine_core.layers.scope import Scope
from engine_core.models import llama


def decoder_layer(layer: Scope) -> list[Block]:
    is_sparse = layer.config.has_experts(layer.layer)
    return llama.decoder_layer(layer, mlp=_experts if is_sparse else llama.dense_mlp)


def _experts(layer: Scope) -> MixtureOfExperts:
    experts = load_experts(layer / "mlp.experts", "gate_proj", "up_proj", "down_proj")
    return MixtureOfExperts(layer / "mlp.gate", experts)
