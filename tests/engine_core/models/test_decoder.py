"""What speculation and recovery rely on: a token's logits do not depend on how it was computed."""

import pytest
import torch

from engine_core.config.model import ModelConfig
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cpu import backend
from engine_core.runner.engine import Engine
from tests.support.rig import prompt_of
from tests.support.tiny_models import make_tiny_model

PAGES = list(range(24))


def logits_of(engine, tokens, start, end, threads):
    with engine.ops.step(threads):
        engine.ops.write_tables([TableWrite(0, 0, PAGES)])
        plan = engine.ops.plan([(0, start, end)])
        x = engine.decoder.embed(tokens[start:end])
        return engine.decoder.logits(engine.decoder.forward(x, plan, [len(x)]))


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_moe", "minimax_m2"])
def test_a_short_span_has_the_logits_of_one_token_at_a_time(
    family, quantization, tmp_path, monkeypatch
):
    monkeypatch.setattr(backend, "RECORDINGS", 3)
    make_tiny_model(family, tmp_path)
    engine = Engine(tmp_path, ModelConfig.load(tmp_path, quantization), len(PAGES))
    tokens, context = prompt_of(300), 250
    at_once = logits_of(engine, tokens, 0, len(tokens), threads=1)
    for size in (1, *range(2, 10), 1):
        engine.pool.tensor[context // 16 + 1 :] = torch.nan
        for start in range(context, context + 27, size):
            span = logits_of(engine, tokens, start, start + size, threads=1 + start % 3)
            assert torch.equal(span, at_once[start : start + size])
