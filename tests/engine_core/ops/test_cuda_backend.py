"""Whole tiny models on the CUDA path, against fp32 transformers."""

from types import SimpleNamespace

import pytest
import torch

from engine_core.batch import Batch
from engine_core.config.model import ModelConfig
from engine_core.runner.engine import Engine
from tests.support import oracle
from tests.support.rig import EVERYTHING, VARIANTS, Rig, prompt_of, tokens_of
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import RankError, StartupError


def assert_near_oracle(gpu, folder, sequence, tokens):
    ids = sequence.tokens[-len(tokens) :]
    assert [token.id for token in tokens] == ids
    expected = oracle.logprobs(folder, sequence.tokens[:-1])[-len(ids) :][range(len(ids)), ids]
    errors = (torch.tensor([token.logprob for token in tokens]) - expected).abs()
    step = torch.finfo(gpu.dtype).eps
    assert errors.mean() < 12 * step and errors.max() < 60 * step


@pytest.mark.parametrize(
    "variant",
    [
        "llama-biases",
        "qwen2-yarn",
        "qwen2-window",
        "qwen3-moe",
        "gpt-oss",
        "gemma4-moe",
        "gemma4-small",
        "glm4",
        "granite-hybrid-no-rope",
        "minimax-m2",
        "ministral3",
    ],
)
def test_each_family_matches_transformers(gpu, variant, tmp_path):
    family, overrides = VARIANTS[variant]
    rig = Rig(make_tiny_model(family, tmp_path, **overrides), device="cuda")
    sequences = [
        rig.sequence(prompt_of(3), **EVERYTHING),
        rig.sequence(prompt_of(20), return_logprob=True),
    ]
    for sequence, results in zip(sequences, rig.finish(sequences, 3, chunks=(11,)), strict=True):
        assert_near_oracle(gpu, tmp_path, sequence, tokens_of(results))


def test_packed_experts_match_the_same_weights_in_floats(gpu, tmp_path):
    plain = make_tiny_model("gpt_oss", tmp_path / "plain")
    packing = {"quant_method": "mxfp4"}
    rig = Rig(make_tiny_model("gpt_oss", tmp_path, quantization_config=packing), device="cuda")
    sequence = rig.sequence(prompt_of(18), **EVERYTHING)
    [results] = rig.finish([sequence], 2)
    # Its products are in bf16 even on the emulator.
    assert_near_oracle(SimpleNamespace(dtype=torch.bfloat16), plain, sequence, tokens_of(results))


def test_the_reference_backend_runs_over_a_gpus_pool(gpu, tmp_path):
    rig = Rig(make_tiny_model("gpt_oss", tmp_path), device="cuda", reference=True)
    sequence = rig.sequence(prompt_of(20), **EVERYTHING)
    [results] = rig.finish([sequence], 2, chunks=(11,))
    assert_near_oracle(gpu, tmp_path, sequence, tokens_of(results))


def test_in_bf16_as_on_a_real_gpu(emulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(emulated_gpu, "dtype", torch.bfloat16)
    test_each_family_matches_transformers(emulated_gpu, "qwen3-moe", tmp_path)


def test_a_short_step_is_one_graph_even_with_a_prompt(emulated_gpu, tmp_path):
    rig = Rig(make_tiny_model("llama", tmp_path), device="cuda")
    stream, prompt = (rig.sequence(prompt_of(n), return_logprob=True) for n in (2, 10))
    rig.finish([stream], 1)
    before = rig.runner.pool.gpu.replays
    for sequence, results in zip((stream, prompt), rig.finish([stream, prompt], 2), strict=True):
        assert_near_oracle(emulated_gpu, tmp_path, sequence, tokens_of(results))
    assert rig.runner.pool.gpu.replays == before + 2


def test_a_fault_that_surfaces_between_passes_ends_the_rank(emulated_gpu, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access was encountered")

    rig = Rig(make_tiny_model("llama", tmp_path, num_hidden_layers=1), device="cuda")
    batch = Batch([rig.span(rig.sequence(prompt_of(2)), 2)])
    monkeypatch.setattr(emulated_gpu, "upload", fail)
    with pytest.raises(RuntimeError):  # the device still answers, so only the request fails
        rig.runner.run(batch)
    monkeypatch.setattr(emulated_gpu, "wait", fail)
    with pytest.raises(RankError, match="device has failed"):
        rig.runner.run(batch)


def test_the_pool_takes_what_its_share_of_the_gpu_has_left(emulated_gpu, tmp_path):
    config = ModelConfig.load(make_tiny_model("llama", tmp_path, num_hidden_layers=1))
    pool = Engine(tmp_path, config, None, "cuda", gpu_share=0.5).pool
    assert 0.9 < pool.pages * pool.page_bytes / (emulated_gpu.memory / 2) < 1
    with pytest.raises(StartupError, match="the GPU has room for"):
        Engine(tmp_path, config, pool.pages + 1, "cuda", gpu_share=0.5)


def test_a_gpu_that_is_not_there_is_named(tmp_path):
    config = ModelConfig.load(make_tiny_model("llama", tmp_path))
    if torch.cuda.is_available():
        pytest.skip("there is one")
    with pytest.raises(StartupError, match="needs GPU 0"):
        Engine(tmp_path, config, 1, "cuda")
