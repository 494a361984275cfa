"""Whole tiny models on the CUDA path, against fp32 transformers."""

import pytest
import torch

from engine_core.batch import Batch, Sequence
from engine_core.engine import Engine
from engine_core.model_config import ModelConfig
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


@pytest.mark.parametrize("variant", ["llama-biases", "qwen2-yarn", "qwen2-window", "qwen3-moe"])
def test_each_family_matches_transformers(gpu, variant, tmp_path):
    family, overrides = VARIANTS[variant]
    rig = Rig(make_tiny_model(family, tmp_path, **overrides), device="cuda")
    sequences = [
        rig.sequence(prompt_of(3), **EVERYTHING),
        rig.sequence(prompt_of(20), return_logprob=True),
    ]
    for sequence, results in zip(sequences, rig.finish(sequences, 3, chunks=(11,)), strict=True):
        assert_near_oracle(gpu, tmp_path, sequence, tokens_of(results))


def test_running_ahead_survives_every_change_of_plan(gpu, tmp_path):
    rig = Rig(make_tiny_model("llama", tmp_path), device="cuda")
    first = rig.sequence(prompt_of(13), return_logprob=True)
    second = rig.sequence(prompt_of(2), {"repetition_penalty": 1.5}, return_logprob=True)
    drawn = {}

    def step(*sequences, copies=()):
        """Returns those that drew a token."""
        spans = [rig.span(sequence, 99) for sequence in sequences]
        before = rig.runner.pool.tensor[: rig.runner.pool.pages].clone()
        results = rig.runner.run(Batch(spans, list(copies)))
        after = rig.runner.pool.tensor[: len(before)]
        changed = (after.view(torch.int16) != before.view(torch.int16)).flatten(1).any(1)
        assert set(changed.nonzero().flatten().tolist()) <= {s.pages[-1] for s in sequences}
        for span, result in zip(spans, results, strict=True):
            if not result.retry_after:
                span.sequence.computed = span.end
                span.sequence.tokens.append(result.drawn[0].id)
                drawn.setdefault(span.sequence, []).append(result.drawn[0])
        return [span.sequence for span, r in zip(spans, results, strict=True) if r.drawn]

    assert step(first, second) == [first, second]
    assert step(first) == [first]
    assert step(second, first) == [first]  # the newcomer is computed ahead instead
    fork = Sequence(first.request, list(first.tokens), 13, 1, [rig.free.pop()], first.computed)
    assert step(second, first, fork, copies=[(first.pages[0], fork.pages[0])]) == [second, first]
    assert step(fork, first) == [fork, first]  # onto a new page, and without `second`
    late = rig.sequence(prompt_of(4), return_logprob=True)
    assert step(first, late, second) == [first, late, second]
    assert step(first, late, second) == [first, late, second]  # a graph of four, padded
    for sequence, tokens in drawn.items():
        assert_near_oracle(gpu, tmp_path, sequence, tokens)


def test_in_bf16_as_on_a_real_gpu(emulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(emulated_gpu, "dtype", torch.bfloat16)
    test_each_family_matches_transformers(emulated_gpu, "qwen3-moe", tmp_path)


def test_a_step_that_was_run_ahead_is_not_run_again(emulated_gpu, tmp_path):
    rig = Rig(make_tiny_model("llama", tmp_path), device="cuda")
    sequence = rig.sequence(prompt_of(2))
    sequence.request.sampling_params.max_new_tokens = 5
    rig.finish([sequence], new_tokens=5)
    assert rig.runner.pool.gpu.replays == 4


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
