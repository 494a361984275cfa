import asyncio

import pytest
import torch

from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import fetch_model
from engine_core.runner.engine import Engine
from tests.support import oracle
from tests.support.cluster import Answer, cluster, make_request
from tests.support.rig import EVERYTHING, VARIANTS, Rig, prompt_of, tokens_of
from tests.support.tiny_models import REAL_MODEL, make_tiny_model
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role


def errors_of(rig, prompt):
    """How far the logprobs of a prompt and two more tokens are from fp32 transformers'."""
    sequence = rig.sequence(prompt, **EVERYTHING)
    [results] = rig.finish([sequence], new_tokens=2, chunks=(11,))
    ids = sequence.tokens[1:]
    expected = oracle.logprobs(rig.folder, sequence.tokens[:-1])[range(len(ids)), ids]
    return (torch.tensor([token.logprob for token in tokens_of(results)]) - expected).abs()


@pytest.mark.parametrize("variant", ["llama-biases", "llama-odd-sizes", "qwen3-moe"])
def test_int8_stays_near_transformers(variant, tmp_path):
    family, overrides = VARIANTS[variant]
    rig = Rig(make_tiny_model(family, tmp_path, **overrides), quantization="int8")
    assert 0.002 < errors_of(rig, prompt_of(60)).median() < 0.1


def test_int8_copes_with_the_real_models_large_activations():
    rig = Rig(fetch_model(REAL_MODEL), quantization="int8")
    assert errors_of(rig, [1, *range(2000, 2040)]).mean() < 0.15


def test_int8_hands_off_between_pools_of_unequal_tensor_parallelism(tmp_path):
    folder, prompt = make_tiny_model("llama", tmp_path, intermediate_size=71), prompt_of(40)

    async def serve():
        pools = {Role.PREFILL: {"tp_size": 1}, Role.DECODE: {"tp_size": 2}}
        async with cluster(folder, pools=pools, quantization="int8") as router:
            return await Answer(router, make_request(prompt, 12, return_logprob=True))

    answer = asyncio.run(serve())
    assert answer.route.transferred_tokens == len(prompt)
    rig = Rig(folder, quantization="int8")
    [results] = rig.finish([rig.sequence(prompt + answer.ids(), **EVERYTHING)], new_tokens=1)
    alone = [token.logprob for token in tokens_of(results)[-13:-1]]
    assert [token.logprob for token in answer.tokens[0]] == pytest.approx(alone, abs=0.005)


def test_fp8_stays_near_transformers(gpu, tmp_path):
    if not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    odd_sizes = VARIANTS["llama-odd-sizes"][1]
    make_tiny_model("llama", tmp_path, attention_bias=True, mlp_bias=True, **odd_sizes)
    rig = Rig(tmp_path, device="cuda", quantization="fp8")
    assert 0.02 < errors_of(rig, prompt_of(10)).mean() < 0.5


def test_quantized_ranks_exchange_no_kv_with_others_and_need_half_the_memory(tmp_path):
    make_tiny_model("llama", tmp_path)
    plain, int8 = ModelConfig.load(tmp_path), ModelConfig.load(tmp_path, "int8")
    assert Engine(tmp_path, plain, 2).fingerprint != Engine(tmp_path, int8, 2).fingerprint
    assert plain.weight_bytes == 2 * int8.weight_bytes


@pytest.mark.parametrize(
    ("family", "quantization", "device", "cause"),
    [
        ("llama", "fp8", "cpu", "fp8 does not run on a CPU"),
        ("llama", "int8", "cuda", "int8 does not run on a GPU"),
        ("llama", "fp8", "cuda", "needs an Ada or Hopper GPU"),
    ],
)
def test_what_cannot_run_is_refused(
    emulated_gpu, family, quantization, device, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr(emulated_gpu, "has_fp8", False)
    config = ModelConfig.load(make_tiny_model(family, tmp_path), quantization)
    with pytest.raises(StartupError, match=cause):
        Engine(tmp_path, config, 2, device)
