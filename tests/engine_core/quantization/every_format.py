"""Serves every format, dense and with experts. It takes minutes, so it runs only when named."""

from functools import partial

import pytest

from tests.support.quantizers import EVERY_EXPERT, FORMATS, assert_served_like, make_quantized_model
from tests.support.tiny_models import make_tiny_model


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("form", FORMATS)
def test_through_a_handoff_from_two_shards_to_one_and_a_recovery(form, family, tmp_path):
    overrides = EVERY_EXPERT if family == "qwen3_moe" else {}
    assert_served_like(
        *make_quantized_model(family, tmp_path, form, **overrides), prefill_tp=2, decode_tp=1
    )


def test_gpt_oss_in_mxfp4(tmp_path):
    packing = {"quant_method": "mxfp4"}
    make = partial(make_tiny_model, "gpt_oss", num_experts_per_tok=4)
    folder = make(tmp_path / "packed", quantization_config=packing)
    assert_served_like(folder, make(tmp_path), prefill_tp=2, decode_tp=1)
