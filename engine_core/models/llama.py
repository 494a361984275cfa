"""Llama. Mistral, Qwen, dense Granite and SmolLM3 differ from it only in their configs."""

from collections.abc import Callable

from engine_core.layers.attention import Attention
from engine_core.layers.block import Block, PreNormBlock, Sublayer
from engine_core.layers.mlp import GatedMlp
from engine_core.layers.scope import Scope


def dense_mlp(layer: Scope) -> Sublayer:
    return GatedMlp(layer / "mlp")


def decoder_layer(layer: Scope, mlp: Callable[[Scope], Sublayer] = dense_mlp) -> list[Block]:
    return [
        PreNormBlock(layer / "input_layernorm", Attention(layer / "self_attn")),
        PreNormBlock(layer / "post_attention_layernorm", mlp(layer)),
    ]
