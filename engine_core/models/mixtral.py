"""Mixtral and MiniMax-M2 are Llama with a mixture of experts in place of each MLP."""

from engine_core.layers.block import Block
from engine_core.layers.experts import MixtureOfExperts, load_experts
from engine_core.layers.scope import Scope
from engine_core.models import llama


def decoder_layer(layer: Scope) -> list[Block]:
    return llama.decoder_layer(layer, mlp=_experts)


def _experts(layer: Scope) -> MixtureOfExperts:
    moe, config = layer / "block_sparse_moe", layer.config.experts
    assert config
    bias = moe.take("e_score_correction_bias", config.count) if config.sigmoid else None
    experts = load_experts(moe / "experts", "w1", "w3", "w2")
    return MixtureOfExperts(moe / "gate", experts, choice_bias=bias)
