"""What families need beyond matching transformers on a plain checkpoint."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_core.config.model import ModelConfig
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from tests.support import oracle
from tests.support.rig import (
    EVERYTHING,
    LONG_ROPE,
    PAGES,
    VARIANTS,
    Rig,
    assert_matches_oracle,
    make_variant,
    prompt_of,
    tokens_of,
)
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import StartupError


def rewrite(folder, weights=dict, config=dict):
    path = folder / "model.safetensors"
    save_file(weights({name: x.clone() for name, x in load_file(path).items()}), path)
    path = folder / "config.json"
    path.write_text(json.dumps(config(json.loads(path.read_text()))))


def scores(rig, length=40):
    sequence = rig.sequence(prompt_of(length), **EVERYTHING)
    [results] = rig.finish([sequence], 3, chunks=(16,))
    return sequence, tokens_of(results)


def fingerprint(folder, **options):
    return Engine(folder, ModelConfig.load(folder, **options), 2).fingerprint


@pytest.mark.parametrize(
    ("variant", "architecture", "prefix"),
    [
        ("gemma3", "Gemma3ForConditionalGeneration", "language_model.model."),
        ("gemma4-small", "Gemma4ForConditionalGeneration", "model.language_model."),
        ("ministral3", "Mistral3ForConditionalGeneration", "language_model.model."),
    ],
)
def test_a_model_with_towers_is_served_as_its_text_model(variant, architecture, prefix, tmp_path):
    plain = fingerprint(make_variant(variant, tmp_path))
    towers = "vision_tower.a.weight", "model.audio_tower.b.weight", "multi_modal_projector.c.weight"

    def nest(weights):
        if prefix.startswith("language_model"):
            weights["language_model.lm_head.weight"] = weights.pop("lm_head.weight")
        weights = {prefix + k[6:] if k.startswith("model.") else k: x for k, x in weights.items()}
        return weights | {name: torch.ones(1) for name in towers}

    outer = {"architectures": [architecture], "vision_config": {}, "eos_token_id": [2, 9]}
    rewrite(tmp_path, nest, lambda config: outer | {"text_config": config})
    assert fingerprint(tmp_path) == plain
    assert ModelConfig.load(tmp_path).eos_token_ids == {2, 9}


def test_only_the_layers_of_multi_token_prediction_are_skipped(tmp_path):
    plain = fingerprint(make_variant("glm4", tmp_path, num_nextn_predict_layers=1))
    rewrite(tmp_path, lambda weights: weights | {"model.layers.2.eh_proj.weight": torch.ones(1)})
    assert fingerprint(tmp_path) == plain
    rewrite(tmp_path, lambda weights: weights | {"model.layers.20.eh_proj.weight": torch.ones(1)})
    with pytest.raises(StartupError, match="would go unused"):
        fingerprint(tmp_path)


def test_longrope_keeps_to_the_factors_of_the_context_that_was_asked_for(tmp_path):
    make_tiny_model("phi3", tmp_path, rope_scaling=LONG_ROPE, original_max_position_embeddings=32)
    assert ModelConfig.load(tmp_path).max_positions == 32
    assert fingerprint(tmp_path) == fingerprint(tmp_path, max_model_len=32)
    assert fingerprint(tmp_path) != fingerprint(tmp_path, max_model_len=33)
    config = ModelConfig.load(tmp_path, max_model_len=100)
    assert config.max_positions == 2048
    rig = Rig(tmp_path, runner=Runner(Engine(tmp_path, config, PAGES)))
    assert_matches_oracle(tmp_path, *scores(rig), tolerance=0.015)


def test_a_residual_stream_past_fp16_is_served(tmp_path):
    def enlarge(weights):
        grown = [name for name in weights if ".post_" in name]
        return weights | {name: (1 + weights[name]) * 30000 for name in grown}

    rewrite(make_variant("gemma3", tmp_path), enlarge)
    sequence, tokens = scores(Rig(tmp_path))
    states = oracle.reference_model(tmp_path)(
        torch.tensor([sequence.tokens]), output_hidden_states=True
    ).hidden_states
    assert states[1].abs().max() > torch.finfo(torch.float16).max
    assert_matches_oracle(tmp_path, sequence, tokens, tolerance=0.015)


@pytest.mark.parametrize("variant", ["gemma3", "granite"])
def test_input_embeds_are_scaled_as_in_transformers(variant, tmp_path):
    rig, prompt = Rig(make_variant(variant, tmp_path)), prompt_of(21)
    embeds = oracle.embeddings(tmp_path, prompt).tolist()
    sequence = rig.sequence(prompt, input_embeds=embeds, return_logprob=True)
    [results] = rig.finish([sequence], 2)
    assert_matches_oracle(tmp_path, sequence, tokens_of(results), tolerance=0.015)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_size_of_the_weights_is_that_of_the_matrices_that_are_packed(variant, tmp_path):
    config = ModelConfig.load(make_variant(variant, tmp_path, shards=1))
    sizes = {
        name: x.numel()
        for name, x in load_file(tmp_path / "model.safetensors").items()
        if x.ndim > 1 and not name.endswith("bias") and not name.startswith(config.unused_tensors)
    }
    twice = sizes["model.layers.1.self_attn.k_proj.weight"] if config.keys_as_values else 0
    assert config.weight_bytes == 2 * (sum(sizes.values()) + twice)


def test_gemma_4_reads_its_layers_shapes_as_transformers_saves_them(tmp_path):
    before = ModelConfig.load(make_variant("gemma4-moe", tmp_path))
    oracle.reference_model(tmp_path).config.save_pretrained(tmp_path)
    assert "per_layer_config" in (tmp_path / "config.json").read_text()
    assert ModelConfig.load(tmp_path) == before


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}),
        ("gemma4-moe", {"global_head_dim": 40}),
        ("gemma4-moe", {"num_global_key_value_heads": 3}),
        ("gemma4-small", {"num_kv_shared_layers": 3}),
        ("gemma4-small", {"vocab_size_per_layer_input": 100}),
        ("glm4", {"n_group": 5}),
        ("glm4", {"partial_rotary_factor": 0.1}),
        ("granite-hybrid", {"layer_types": ["attention", "mamba"]}),
        ("minimax-m2", {"attn_type_list": [0, 1]}),
        ("minimax-m2", {"qk_norm_type": "per_head"}),
        ("smollm3", {"no_rope_layers": [1]}),
    ],
)
def test_what_a_family_would_not_honour_is_refused_by_name(variant, keys, tmp_path):
    with pytest.raises(StartupError, match=f"`{next(iter(keys))}`"):
        ModelConfig.load(make_variant(variant, tmp_path), overrides=keys)
