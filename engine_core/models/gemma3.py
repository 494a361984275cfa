"""Gemma 3 has a norm after each sublayer, as well as before it."""

from engine_core.layers.attention import Attention
from engine_core.layers.block import Block, SandwichBlock
from engine_core.layers.mlp import GatedMlp
from engine_core.layers.scope import Scope


def decoder_layer(layer: Scope) -> list[Block]:
    return [attention_block(layer), mlp_block(layer)]


def attention_block(layer: Scope) -> Block:
    attention = Attention(layer / "self_attn")
    return SandwichBlock(layer / "input_layernorm", attention, layer / "post_attention_layernorm")


def mlp_block(layer: Scope, scale: float = 1.0) -> Block:
    before, after = layer / "pre_feedforward_layernorm", layer / "post_feedforward_layernorm"
    return SandwichBlock(before, GatedMlp(layer / "mlp"), after, scale)
