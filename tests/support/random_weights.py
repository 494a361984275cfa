"""Random weights for a config, under the names that the family's published checkpoints use."""

import torch

from engine_core.quantization.base import Projection
from engine_core.quantization.grouped import MXFP4

# So sharp that when rounding swaps the last chosen expert, its weight is next to nothing.
ROUTER_GAIN = 3.0


def random_weights(config, seed):
    weights = _Weights(config, seed)
    hidden = config["hidden_size"]
    # Sharp attention and small embeddings make the output depend on the whole context.
    weights.linear("model.embed_tokens", config["vocab_size"], hidden, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights.norm(f"{layer}.input_layernorm")
        weights.attention(f"{layer}.self_attn", index)
        weights.norm(f"{layer}.post_attention_layernorm")
        weights.feed_forward(layer, index)
    weights.norm("model.norm")
    if size := config.get("hidden_size_per_layer_input"):
        width = config["num_hidden_layers"] * size
        weights.linear("model.embed_tokens_per_layer", config["vocab_size"], width, gain=2.0)
        weights.linear("model.per_layer_model_projection", width, hidden)
        weights.norm("model.per_layer_projection_norm", size)
    if not config["tie_word_embeddings"]:
        weights.linear("lm_head", config["vocab_size"], hidden, gain=2.0)
    dtype = getattr(torch, config["dtype"])
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in weights.items()}


class _Weights(dict):
    def __init__(self, config, seed):
        self.config, self.generator = config, torch.Generator().manual_seed(seed)
        self.family, self.hidden = config["model_type"], config["hidden_size"]

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def norm(self, name, size=None):
        centre = 0 if self.family == "gemma3_text" else 1
        self[f"{name}.weight"] = centre + 0.2 * self.noise(size or self.hidden)

    def linear(self, name, outputs, inputs, bias=False, gain=1.0):
        self[f"{name}.weight"] = self.noise(outputs, inputs) * gain / inputs**0.5
        if bias:
            self[f"{name}.bias"] = 0.3 * self.noise(outputs)

    def fuse(self, name, fused, *parts):
        self[f"{name}.{fused}.weight"] = torch.cat([self.pop(f"{name}.{x}.weight") for x in parts])

    def attention(self, name, index):
        config, family, hidden = self.config, self.family, self.hidden
        dim = config.get("head_dim") or hidden // config["num_attention_heads"]
        is_global = family.startswith("gemma4") and config["layer_types"][index] == "full_attention"
        has_no_values = is_global and config["attention_k_eq_v"]
        dim = config["global_head_dim"] if is_global else dim
        kv_heads = config["num_global_key_value_heads" if has_no_values else "num_key_value_heads"]
        queries, keys = config["num_attention_heads"] * dim, kv_heads * dim
        bias = config.get("attention_bias")
        self.linear(f"{name}.q_proj", queries, hidden, bias or family == "qwen2", gain=2.0)
        self.linear(f"{name}.k_proj", keys, hidden, bias or family == "qwen2")
        self.linear(f"{name}.v_proj", keys, hidden, bias or family == "qwen2")
        self.linear(f"{name}.o_proj", hidden, queries, bias and family != "glm4_moe")
        if family == "phi3":
            self.fuse(name, "qkv_proj", "q_proj", "k_proj", "v_proj")
        elif family == "minimax_m2":
            self.norm(f"{name}.q_norm", queries)
            self.norm(f"{name}.k_norm", keys)
        elif family.startswith(("qwen3", "gemma")) or config.get("use_qk_norm"):
            self.norm(f"{name}.q_norm", dim)
            self.norm(f"{name}.k_norm", dim)
        if family.startswith("gemma4"):
            self[f"{name}.q_norm.weight"] *= 2 / dim**0.5  # Its softmax has no scale of its own.
        if has_no_values:
            del self[f"{name}.v_proj.weight"]

    def feed_forward(self, layer, index):
        config, family, inner = self.config, self.family, self.config["intermediate_size"]
        mlp, moe = f"{layer}.mlp", f"{layer}.block_sparse_moe"
        if family == "gpt_oss":
            self[f"{layer}.self_attn.sinks"] = 2 * self.noise(config["num_attention_heads"])
            self.gpt_oss_experts(mlp, config["num_local_experts"], inner)
        elif family in ("mixtral", "minimax_m2"):
            self.experts(moe, config["num_local_experts"], inner, ["w1", "w3", "w2"])
            if family == "minimax_m2":
                self[f"{moe}.e_score_correction_bias"] = 0.3 * self.noise(
                    config["num_local_experts"]
                )
        elif family == "qwen3_moe" and index not in config.get("mlp_only_layers", []):
            self.experts(mlp, config["num_experts"], config["moe_intermediate_size"])
        elif family == "glm4_moe" and index >= config["first_k_dense_replace"]:
            count, size = config["n_routed_experts"], config["moe_intermediate_size"]
            self.experts(mlp, count, size)
            self[f"{mlp}.gate.e_score_correction_bias"] = 0.3 * self.noise(count)
            self.mlp(f"{mlp}.shared_experts", size * config["n_shared_experts"])
        elif family.startswith("granitemoe"):
            if count := config["num_local_experts"]:
                self.linear(f"{moe}.router.layer", count, self.hidden, gain=ROUTER_GAIN)
                self.stack(
                    f"{moe}.input_linear.weight", f"{moe}.output_linear.weight", count, inner
                )
            if size := config.get("shared_intermediate_size"):
                self.mlp(f"{layer}.shared_mlp", size, ["gate", "up", "output_linear"])
                self.fuse(f"{layer}.shared_mlp", "input_linear", "gate", "up")
        else:
            is_last = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
            self.mlp(mlp, inner * (2 if is_last and config["use_double_wide_mlp"] else 1))
        if family == "phi3":
            self.fuse(mlp, "gate_up_proj", "gate_proj", "up_proj")
        elif family.startswith("gemma"):
            self.norm(f"{layer}.pre_feedforward_layernorm")
            self.norm(f"{layer}.post_feedforward_layernorm")
        if family.startswith("gemma4"):
            self.gemma4_additions(layer)

    def gemma4_additions(self, layer):
        config, hidden = self.config, self.hidden
        self[f"{layer}.layer_scalar"] = 0.7 + 0.1 * self.noise(1)
        if size := config.get("hidden_size_per_layer_input"):
            self.linear(f"{layer}.per_layer_input_gate", size, hidden)
            self.linear(f"{layer}.per_layer_projection", hidden, size)
            self.norm(f"{layer}.post_per_layer_input_norm")
        if config.get("enable_moe_block"):
            count, size = config["num_experts"], config["moe_intermediate_size"]
            self.stack(f"{layer}.experts.gate_up_proj", f"{layer}.experts.down_proj", count, size)
            self.linear(f"{layer}.router.proj", count, hidden, gain=ROUTER_GAIN * hidden**0.5)
            self[f"{layer}.router.scale"] = 1 + 0.2 * self.noise(hidden)
            self[f"{layer}.router.per_expert_scale"] = 1 + 0.3 * self.noise(count)
            for name in ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
                self.norm(f"{layer}.{name}")
            self.norm(f"{layer}.pre_feedforward_layernorm_2")

    def mlp(self, name, size, parts=None):
        gate, up, down = parts or ("gate_proj", "up_proj", "down_proj")
        bias = self.config.get("mlp_bias")
        self.linear(f"{name}.{gate}", size, self.hidden, bias)
        self.linear(f"{name}.{up}", size, self.hidden, bias)
        self.linear(f"{name}.{down}", self.hidden, size, bias)

    def experts(self, name, count, size, parts=None):
        self.linear(f"{name}.gate", count, self.hidden, gain=ROUTER_GAIN)
        for expert in range(count):
            self.mlp(f"{name}.experts.{expert}", size, parts)

    def stack(self, gate_up, down, count, size):
        self[gate_up] = self.noise(count, 2 * size, self.hidden) / self.hidden**0.5
        self[down] = self.noise(count, self.hidden, size) / size**0.5

    def gpt_oss_experts(self, name, count, inner):
        hidden, as_bytes = self.hidden, {"dtype": torch.uint8, "generator": self.generator}
        self.linear(f"{name}.router", count, hidden, bias=True, gain=ROUTER_GAIN)
        for part, outputs, inputs in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
            part, shape = f"{name}.experts.{part}_proj", (count, outputs, inputs // 32)
            self[f"{part}_bias"] = 0.3 * self.noise(count, outputs)
            blocks = torch.randint(256, (*shape, 16), **as_bytes)
            scales = torch.randint(121, 124, shape, **as_bytes)
            if "quantization_config" in self.config:
                self.update({f"{part}_blocks": blocks, f"{part}_scales": scales})
            else:  # the same weights, so that this model is the oracle of the packed one
                packed = Projection(blocks.flatten(2), scales=scales)
                self[part] = MXFP4.dequantize(packed).mT.contiguous()
