import json

import pytest

from engine_core.config.model import ModelConfig
from engine_core.distributed.sharding import Shard, part

MIXTRAL_8X7B = {
    "architectures": ["MixtralForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 32768,
    "num_attention_heads": 32,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.02,
    "sliding_window": None,
    "vocab_size": 32000,
}
QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "decoder_sparse_step": 1,
    "head_dim": 128,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "max_window_layers": 48,
    "mlp_only_layers": [],
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "sliding_window": None,
    "use_sliding_window": False,
    "vocab_size": 151936,
}


@pytest.mark.parametrize(("content", "parameters"), [(MIXTRAL_8X7B, 46.7e9), (QWEN3_30B, 30.5e9)])
def test_a_group_of_eight_holds_little_more_than_one_copy(tmp_path, content, parameters):
    (tmp_path / "config.json").write_text(json.dumps(content))
    config = ModelConfig.load(tmp_path)
    assert config.weight_bytes == pytest.approx(2 * parameters, rel=0.002)
    assert 1 < 8 * Shard(tp_size=2, dp_size=4).weight_bytes(config) / config.weight_bytes < 1.3


def test_parts_cover_everything_and_overlap_only_when_there_are_too_few():
    for total in range(1, 20):
        for count in range(1, 20):
            held = [thing for index in range(count) for thing in part(total, index, count)]
            assert sorted(held) == held and set(held) == set(range(total))
            assert len(held) == max(total, count)
