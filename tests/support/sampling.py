"""Sequences, samplers and a plain reference for the sampling tests."""

import json
import math
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import torch

from engine_core.batch import Sequence, Span
from engine_core.loading.model_files import fetch_model
from engine_core.sampling.sampler import Sampler
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

EOS = 2
THINK, END_THINK, TOOL_CALL, END_TOOL_CALL = range(49152, 49156)
VOCAB_SIZE = 49163  # padded past the tokenizer, and not a whole number of mask bytes


def make_sequence(prompt=(1,), generated=(), choice=0, **fields):
    """`fields` may belong to the request or to its sampling parameters."""
    own = TokenizedGenerateReqInput.__struct_fields__
    params = SamplingParams(**{"seed": 0} | {k: v for k, v in fields.items() if k not in own})
    request = TokenizedGenerateReqInput(
        sampling_params=params, **{k: v for k, v in fields.items() if k in own}
    )
    return Sequence(request, [*prompt, *generated], len(prompt), choice)


def plain_sampler(vocab_size):
    return Sampler(Path("no-tokenizer-here"), vocab_size, frozenset({EOS}))


def draw(sampler, logits, sequences, draws=1):
    spans = [Span(sequence, 0, len(sequence.tokens), draws) for sequence in sequences]
    return sampler.draw(logits.reshape(len(sequences), -1).clone(), spans).wait_and_read()


def next_id(sampler, logits, sequence):
    [result] = draw(sampler, logits, [sequence])
    if isinstance(result, RequestError):
        raise result
    return result[0].id


def generate(sampler, logits, sequence, count):
    for _ in range(count):
        sequence.tokens.append(next_id(sampler, logits, sequence))
    return sequence.tokens[sequence.prompt_length :]


def preferring(*tokens, vocab_size=VOCAB_SIZE):
    """Logits that all but certainly give the first of these tokens that is allowed."""
    logits = torch.zeros(vocab_size)
    for place, token in enumerate(reversed(tokens), 1):
        logits[token] = 50.0 * place
    return logits


@cache
def _reasoning_directory():
    real = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    tokenizer = json.loads((real / "tokenizer.json").read_bytes())
    for token, text in enumerate(["<think>", "</think>", "<tool_call>", "</tool_call>"], THINK):
        added = {"id": token, "content": text, "special": False}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    directory = tempfile.TemporaryDirectory()
    (Path(directory.name) / "tokenizer.json").write_text(json.dumps(tokenizer))
    return directory


def reasoning_model():
    """A sampler's arguments for SmolLM2's tokenizer, with the four tokens that Qwen3 adds."""
    return Path(_reasoning_directory().name), VOCAB_SIZE, frozenset({EOS})


@cache
def real_sampler():
    return Sampler(*reasoning_model())


@cache
def real_vocabulary():
    return Vocabulary(*reasoning_model())


def reference_distribution(logits, sequence):
    """{token: probability} over the survivors, by the definitions and with full sorts."""
    params = sequence.request.sampling_params
    scores = _reference_scores(logits.tolist(), sequence)
    temperature = 0 if params.top_k == 1 else params.temperature
    filter_temperature = 1 if params.temperature_last else temperature
    kept = sorted((t for t, s in enumerate(scores) if s > -math.inf), key=lambda t: -scores[t])

    def probabilities(scale):
        weights = {t: math.exp((scores[t] - scores[kept[0]]) / scale) for t in kept}
        total = sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def prefix(ranked, p, is_enough):
        mass = 0
        for count, token in enumerate(ranked, 1):
            mass += p[token]
            if is_enough(mass) and count >= params.min_keep:
                return ranked[:count]
        return ranked

    if filter_temperature == 0:
        return {kept[0]: 1.0}
    if params.top_k > 0:
        kept = kept[: params.top_k]
    if params.typical_p < 1:
        p = probabilities(filter_temperature)
        entropy = -sum(value * math.log(value) for value in p.values())
        nearest = sorted(kept, key=lambda t: abs(math.log(p[t]) + entropy))
        kept = sorted(prefix(nearest, p, lambda m: m > params.typical_p), key=lambda t: -scores[t])
    if params.top_p < 1:
        kept = prefix(kept, probabilities(filter_temperature), lambda m: m >= params.top_p)
    p = probabilities(filter_temperature)
    floor = params.min_p * p[kept[0]]
    kept = [t for rank, t in enumerate(kept) if p[t] >= floor or rank < params.min_keep]
    return probabilities(temperature) if temperature else {kept[0]: 1.0}


def _reference_scores(scores, sequence):
    params = sequence.request.sampling_params
    for token, bias in (params.logit_bias or {}).items():
        scores[int(token)] += bias
    generated, seen = sequence.tokens[sequence.prompt_length :], sequence.tokens
    if (window := params.penalty_window) is not None:
        generated = seen = generated[-window:] if window > 0 else []
    for token in set(seen):
        penalty = params.repetition_penalty
        scores[token] *= 1 / penalty if scores[token] > 0 else penalty
    for token, count in Counter(generated).items():
        scores[token] -= count * params.frequency_penalty + params.presence_penalty
    if params.prevent_eos:
        scores[EOS] = -math.inf
    if sequence.generated < params.min_new_tokens:
        for token in [EOS, *(params.stop_token_ids or [])]:
            scores[token] = -math.inf
    return scores
