"""Phi-3 and Phi-4 are Llama with their projections stored fused."""

from engine_core.layers.attention import Attention
from engine_core.layers.block import Block, PreNormBlock
from engine_core.layers.mlp import GatedMlp
from engine_core.layers.scope import Scope


def decoder_layer(layer: Scope) -> list[Block]:
    attention = Attention(layer / "self_attn", fused="qkv_proj")
    mlp = GatedMlp(layer / "mlp", fused="gate_up_proj")
    return [
        PreNormBlock(layer / "input_layernorm", attention),
        PreNormBlock(layer / "post_attention_layernorm", mlp),
    ]
