"""Mixtral is Llama with a mixture of experts in place of each MLP."""

from engine_core.layers.block import PreNormBlock
from engine_core.layers.experts import MixtureOfExperts, load_experts
from engine_core.layers.scope import Scope
from engine_core.models import llama


def decoder_layer(layer: Scope) -> list[PreNormBlock]:
    return llama.decoder_layer(layer, mlp=_experts)


def _experts(layer: Scope) -> MixtureOfExperts:
    moe = layer / "block_sparse_moe"
    return MixtureOfExperts(moe / "gate", load_experts(moe / "experts", "w1", "w3", "w2"))
