"""Sequences for tests of the code that decides, which needs no model."""

from engine_core.batch import Sequence
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput


def make_sequence(tokens, **fields):
    tokens = list(tokens)
    params = SamplingParams(max_new_tokens=100, seed=0)
    request = TokenizedGenerateReqInput(input_ids=tokens, sampling_params=params, **fields)
    return Sequence(request, list(tokens), len(tokens))
