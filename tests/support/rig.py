"""A runner that is stepped by hand, and the model variants that every backend must match."""

import random

import pytest
import torch

from engine_core.batch import PAGE_TOKENS, Batch, Sequence, Span
from engine_core.config.model import ModelConfig
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from tests.support import oracle
from tests.support.tiny_models import VOCAB_SIZE, make_tiny_model
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

PAGES = 64
EVERYTHING = {"return_logprob": True, "logprob_start_len": 0}

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1, 1.1, 1.2, 1.5, 2, 2.5],
    "long_factor": [1, 2, 4, 8, 16, 32],
}
VARIANTS = {
    "gemma3": ("gemma3_text", {"final_logit_softcapping": 4.0}),
    "gemma4-dense": ("gemma4_unified_text", {}),
    "gemma4-moe": ("gemma4_text", {}),
    "gemma4-small": (
        "gemma4_text",
        {
            "attention_k_eq_v": False,
            "enable_moe_block": False,
            "hidden_size_per_layer_input": 32,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "glm4": ("glm4_moe", {}),
    "gpt-oss": ("gpt_oss", {}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", {}),
    "granite-moe-shared": ("granitemoeshared", {"num_experts_per_tok": 3}),
    "granite-hybrid": ("granitemoehybrid", {}),
    "granite-hybrid-no-rope": (
        "granitemoehybrid",
        {"position_embedding_type": "nope", "num_local_experts": 4, "num_experts_per_tok": 3},
    ),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shards": 3}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": "float16"}),
    "llama-odd-sizes": ("llama", {"hidden_size": 52, "head_dim": 48, "intermediate_size": 71}),
    "llama3-rope": ("llama", {"rope_scaling": LLAMA3_ROPE, "num_key_value_heads": 4}),
    "linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "minimax-m2": ("minimax_m2", {}),
    "ministral3": ("ministral3", {}),
    "mistral-window": ("mistral", {"num_key_value_heads": 1, "dtype": "float32"}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN_ROPE | {"rope_theta": 500.0}}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
    ),
    "mixtral": ("mixtral", {"seed": 9}),  # in which no two experts tie to within rounding
    "phi3-window": ("phi3", {}),
    "phi4-longrope": (
        "phi3",
        {
            "rope_scaling": LONG_ROPE,
            "original_max_position_embeddings": 512,
            "sliding_window": 9999,
        },
    ),
    "smollm3": ("smollm3", {"use_sliding_window": True, "sliding_window": 20}),
    "qwen3-moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3-moe-dense-layer": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "qwen3": ("qwen3", {}),
    "qwen3-layer-types": (
        "qwen3",
        {
            "use_sliding_window": True,
            "sliding_window": 130,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
}


def make_variant(variant, folder, **more):
    family, overrides = VARIANTS[variant]
    return make_tiny_model(family, folder, **overrides | more)


class Rig:
    """A runner whose pool starts as NaN and hands its pages out in a random order."""

    def __init__(self, folder, threads=1, device="cpu", runner=None, quantization=None, **options):
        self.folder = folder
        config = ModelConfig.load(folder, quantization)
        self.runner = runner or Runner(Engine(folder, config, PAGES, device, **options), threads)
        self.runner.warm_up()
        self.runner.pool.tensor.fill_(torch.nan)
        self.free = random.Random(0).sample(range(self.runner.pool.pages), self.runner.pool.pages)

    def sequence(self, prompt, params=None, **fields):
        params = SamplingParams(max_new_tokens=99, seed=1, ignore_eos=True, **params or {})
        request = TokenizedGenerateReqInput(
            rid="r", input_ids=prompt, sampling_params=params, **fields
        )
        return Sequence(request, list(prompt), len(prompt))

    def span(self, sequence, rows):
        end = min(sequence.computed + rows, len(sequence.tokens))
        while len(sequence.pages) < -(-end // PAGE_TOKENS) * len(self.runner.pool.groups):
            sequence.pages.append(self.free.pop())
        return Span(sequence, sequence.computed, end, draws=int(end == len(sequence.tokens)))

    def finish(self, sequences, new_tokens, chunks=(1000,)):
        """Steps them together, and returns the results of each one's spans."""
        sizes = random.Random(1)
        results = {sequence: [] for sequence in sequences}
        while active := [s for s in sequences if s.generated < new_tokens]:
            spans = [self.span(sequence, sizes.choice(chunks)) for sequence in active]
            for span, result in zip(spans, self.runner.run(Batch(spans)), strict=True):
                assert result.error is None
                if result.retry_after:
                    continue
                span.sequence.computed = span.end
                span.sequence.tokens += [token.id for token in result.drawn]
                results[span.sequence].append(result)
        return list(results.values())


def tokens_of(results):
    return [token for result in results for token in result.scored + result.drawn]


def prompt_of(length, vocab_size=VOCAB_SIZE):
    return random.Random(length).choices(range(vocab_size), k=length)


def assert_matches_oracle(folder, sequence, tokens, tolerance):
    """`tokens` are the last ones of the sequence."""
    ids = sequence.tokens[-len(tokens) :]
    assert [token.id for token in tokens] == ids
    expected = oracle.logprobs(folder, sequence.tokens[:-1])[-len(tokens) :]
    assert [token.logprob for token in tokens] == pytest.approx(
        expected[range(len(ids)), ids].tolist(), abs=tolerance
    )
