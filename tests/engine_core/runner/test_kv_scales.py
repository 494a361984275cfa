import pytest
from safetensors.torch import load_file, save_file

from tests.support.rig import EVERYTHING, Rig, assert_matches_oracle, prompt_of, tokens_of
from tests.support.tiny_models import make_tiny_model


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("family", "exponents"),
    [
        ("gemma3_text", {"input_layernorm": 12, "self_attn.v_proj": 12}),
        ("llama", {"self_attn.v_proj": 17, "self_attn.o_proj": -17}),
        ("qwen3", {"self_attn.k_norm": 15, "self_attn.q_norm": -15}),
    ],
)
def test_kv_beyond_fp16_is_served_right(tmp_path, family, exponents, reference):
    path = make_tiny_model(family, tmp_path) / "model.safetensors"
    weights = load_file(path)
    for name, exponent in exponents.items():
        weights[f"model.layers.1.{name}.weight"] *= 2.0**exponent
    save_file(weights, path)
    rig = Rig(tmp_path, reference=reference)
    sequence = rig.sequence(prompt_of(40), **EVERYTHING)
    (results,) = rig.finish([sequence], 5)
    assert_matches_oracle(tmp_path, sequence, tokens_of(results), tolerance=0.02)
    pool = rig.runner.pool
    stored = zip(pool.keys_and_values(1), pool.scales(1), strict=True)
    assert max(cache.nan_to_num().abs().max().float() / scale for cache, scale in stored) > 65504
    assert pool.scales(0).tolist() == [1, 1]
