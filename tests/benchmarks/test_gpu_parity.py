"""The parity stage's reference and limits, with the CPU's engine in the place of a card."""

import pytest
import torch

from benchmarks.gpu.parity import reference, steps
from benchmarks.gpu.parity.driver import Case, Driver
from benchmarks.gpu.parity.families import FAMILIES, TOY_WINDOW, shortened
from benchmarks.gpu.parity.tolerance import limits, row_errors
from benchmarks.gpu.parity.weights import random_model, write_checkpoint
from engine_core.config.model import ModelConfig
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner

PROBES = list(range(16))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Even toy texts then take the reference several chunks, and each chunk several blocks."""
    monkeypatch.setattr(steps.graphs, "SIZES", (1, 4, 8))
    monkeypatch.setattr(reference, "CHUNK_TOKENS", 15)
    monkeypatch.setattr(reference, "BLOCK_SCORES", 200)
    monkeypatch.setattr(reference, "HEAD_ROWS", 5)


def share_of_limits(family, folder, **fault):
    config = shortened(family, folder, toy=True) | {"num_hidden_layers": 2}
    write_checkpoint(config | fault, "cpu", folder, mxfp4=False)
    runner, texts = Runner(Engine(folder, ModelConfig.load(folder), steps.TOY.pages)), []
    driver = Driver(runner, list(range(runner.pool.pages)), config["vocab_size"], PROBES, texts)
    steps.run_steps(driver, steps.TOY)
    cases, *places, ours = zip(*driver.observations, strict=True)
    places = list(zip(*places, strict=True))
    exact, rounded = (
        reference.logprobs(random_model(config, "cpu"), precision, texts, places, PROBES)
        for precision in ("fp32", "bf16")
    )
    found = limits(cases, row_errors(torch.tensor(ours), exact), row_errors(rounded, exact))
    return max(limit.used for limit in found)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_engine_is_well_within_the_limits(family, tmp_path):
    assert share_of_limits(family, tmp_path) < 0.5


def test_a_window_that_is_one_token_too_long_is_not(tmp_path):
    assert share_of_limits("mistral", tmp_path, sliding_window=TOY_WINDOW + 1) > 2


@pytest.mark.parametrize(
    ("rows", "error", "broken"),
    [
        (slice(3, 4), torch.nan, ["decode, small: worst"]),
        (slice(0, 8), 2.0, ["decode, small: median"]),
        (slice(0, 40), 1.6, ["decode: median", "decode, small: median", "decode, large: median"]),
    ],
)
def test_each_extent_of_fault_breaks_its_limit(rows, error, broken):
    cases = [Case("decode", "small")] * 8 + [Case("decode", "large")] * 32
    exact, ours = torch.zeros(40, 4), torch.ones(40, 4)
    theirs = row_errors(ours, exact)
    ours[rows] = error
    found = limits(cases, row_errors(ours, exact), theirs)
    assert [limit.what for limit in found if limit.used > 1] == broken
