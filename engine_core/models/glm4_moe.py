"""GLM-4.5 to 4.7 have a few dense layers, and then experts beside a shared MLP."""

from engine_core.layers.block import Block
from engine_core.layers.experts import MixtureOfExperts, load_experts
from engine_core.layers.mlp import GatedMlp
from engine_core.layers.scope import Scope
from engine_core.models import llama


def decoder_layer(layer: Scope) -> list[Block]:
    is_sparse = layer.config.has_experts(layer.layer)
    return llama.decoder_layer(layer, mlp=_experts if is_sparse else llama.dense_mlp)


def _experts(layer: Scope) -> MixtureOfExperts:
    mlp, config = layer / "mlp", layer.config.experts
    assert config
    return MixtureOfExperts(
        mlp / "gate",
        load_experts(mlp / "experts", "gate_proj", "up_proj", "down_proj"),
        choice_bias=mlp.take("gate.e_score_correction_bias", config.count),
        shared=GatedMlp(mlp / "shared_experts") if config.shared_size else None,
    )
