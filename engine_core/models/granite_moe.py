"""These Granites have stacked experts, or a shared MLP, or both."""

from engine_core.layers.block import Block, Sublayer
from engine_core.layers.experts import MixtureOfExperts, load_stacked_experts
from engine_core.layers.mlp import GatedMlp
from engine_core.layers.scope import Scope
from engine_core.models import llama


def decoder_layer(layer: Scope) -> list[Block]:
    return llama.decoder_layer(layer, mlp=_experts if layer.config.experts else _shared_mlp)


def _shared_mlp(layer: Scope) -> GatedMlp:
    return GatedMlp(layer / "shared_mlp", fused="input_linear", down="output_linear")


def _experts(layer: Scope) -> Sublayer:
    moe = layer / "block_sparse_moe"
    experts = load_stacked_experts(moe, "input_linear.weight", "output_linear.weight")
    shared = _shared_mlp(layer) if layer.config.mlp_size(layer.layer) else None
    return MixtureOfExperts(moe / "router.layer", experts, shared=shared)
