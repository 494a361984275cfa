"""Tiny random models that the whole server can serve. Making one does not import transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine_core.config.registry import FAMILIES
from engine_core.quantization.base import Projection
from engine_core.quantization.grouped import MXFP4

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = 2
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256  # then one token for each byte
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

BASE_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
    "dtype": "bfloat16",
}
FAMILY_CONFIG = {
    "gpt_oss": {
        "attention_bias": True,
        "head_dim": 16,
        "intermediate_size": 96,
        "num_experts_per_tok": 2,
        "num_local_experts": 4,
        "sliding_window": 12,
        "swiglu_limit": 1.5,
    },
    "mistral": {"sliding_window": 40},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
}


def make_tiny_model(family: str, folder: Path, *, seed=0, shards=1, **overrides) -> Path:
    """Writes a model of one of `FAMILIES`. `overrides` are keys of config.json."""
    config = {"architectures": [FAMILIES[family].architecture], "model_type": family}
    config |= BASE_CONFIG | FAMILY_CONFIG.get(family, {}) | overrides
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    _write_weights(folder, _random_weights(config, seed), shards)
    _write_tokenizer(folder)
    return folder


def _random_weights(config, seed):
    generator = torch.Generator().manual_seed(seed)
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "qwen2"
    weights = {}

    def norm(name, size):
        weights[f"{name}.weight"] = 1 + 0.2 * torch.randn(size, generator=generator)

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        matrix = torch.randn(outputs, inputs, generator=generator)
        weights[f"{name}.weight"] = matrix * gain / inputs**0.5
        if bias:
            weights[f"{name}.bias"] = 0.3 * torch.randn(outputs, generator=generator)

    def mlp(name, size, parts=None):
        gate, up, down = parts or ("gate_proj", "up_proj", "down_proj")
        linear(f"{name}.{gate}", size, hidden, mlp_bias)
        linear(f"{name}.{up}", size, hidden, mlp_bias)
        linear(f"{name}.{down}", hidden, size, mlp_bias)

    def experts(name, count, size, parts=None):
        # So sharp that when rounding swaps the last chosen expert, its weight is next to nothing.
        linear(f"{name}.gate", count, hidden, gain=3.0)
        for expert in range(count):
            mlp(f"{name}.experts.{expert}", size, parts)

    def stacked_experts(name, count):
        linear(f"{name}.router", count, hidden, bias=True, gain=3.0)
        for part, outputs, inputs in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
            part = f"{name}.experts.{part}_proj"
            weights[f"{part}_bias"] = 0.3 * torch.randn(count, outputs, generator=generator)
            shape, as_bytes = (
                (count, outputs, inputs // 32),
                {"dtype": torch.uint8, "generator": generator},
            )
            blocks = torch.randint(256, (*shape, 16), **as_bytes)
            scales = torch.randint(121, 124, shape, **as_bytes)
            if "quantization_config" in config:
                weights.update({f"{part}_blocks": blocks, f"{part}_scales": scales})
            else:  # the same weights, so that this model is the oracle of the packed one
                packed = Projection(blocks.flatten(2), scales=scales)
                weights[part] = MXFP4.dequantize(packed).mT.contiguous()

    # Sharp attention and small embeddings make the output depend on the whole context.
    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        linear(f"{layer}.self_attn.q_proj", queries, hidden, qkv_bias, gain=2.0)
        linear(f"{layer}.self_attn.k_proj", keys, hidden, qkv_bias)
        linear(f"{layer}.self_attn.v_proj", keys, hidden, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        if family.startswith("qwen3"):
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if family == "gpt_oss":
            sinks = 2 * torch.randn(config["num_attention_heads"], generator=generator)
            weights[f"{layer}.self_attn.sinks"] = sinks
            stacked_experts(f"{layer}.mlp", config["num_local_experts"])
        elif family == "mixtral":
            experts(
                f"{layer}.block_sparse_moe", config["num_local_experts"], inner, ["w1", "w3", "w2"]
            )
        elif family == "qwen3_moe" and index not in config.get("mlp_only_layers", []):
            experts(f"{layer}.mlp", config["num_experts"], config["moe_intermediate_size"])
        else:
            mlp(f"{layer}.mlp", inner)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2.0)
    dtype = getattr(torch, config["dtype"])
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in weights.items()}


def _write_weights(folder, weights, shards):
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(weights)[shard::shards]
        save_file({name: weights[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder):
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
