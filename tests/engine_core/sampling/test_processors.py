import math

import pytest
import torch

from engine_core.sampling import processors
from tests.support.sampling import (
    draw,
    generate,
    make_sequence,
    next_id,
    plain_sampler,
    preferring,
    real_sampler,
    real_vocabulary,
)

PLUG_IN = """
def make(params, vocabulary):
    offset = params["offset"]

    def process(logits, tokens, prompt_length):
        logits[len(tokens) - prompt_length + offset] = float(params.get("value", 99))

    return process
"""


def using(name, prompt=(1,), generated=(), **params):
    return make_sequence(prompt, generated, custom_logit_processor=name, custom_params=params)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "counting_plug_in.py").write_text(PLUG_IN)
    metadata = tmp_path / "counting-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: counting\nVersion: 1.0\n")
    entry = "[twinpool.logit_processors]\ncounting = counting_plug_in:make\n"
    (metadata / "entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    processors._installed.cache_clear()
    yield "counting"
    processors._installed.cache_clear()


def test_an_installed_processor_gets_its_params_and_the_tokens(installed):
    assert generate(plain_sampler(8), torch.zeros(8), using(installed, offset=3), 3) == [3, 4, 5]


def test_a_broken_processor_fails_alone(installed):
    sequences = [
        using(installed, offset=100),
        using(installed, offset=0, value=math.nan),
        using(installed),
        using(installed, offset=6),
    ]
    *failed, [token] = draw(plain_sampler(8), torch.zeros(4, 8), sequences)
    assert token.id == 6
    assert [error.status for error in failed] == [500, 500, 500]
    assert "IndexError" in failed[0].message


@pytest.mark.parametrize(
    ("name", "expected"), [("allowed_tokens", {1, 4}), ("banned_tokens", {0, 2, 3})]
)
def test_token_lists(name, expected):
    [tokens] = draw(plain_sampler(5), torch.zeros(5), [using(name, token_ids=[4, 1, 4])], 100)
    assert {token.id for token in tokens} == expected


@pytest.mark.parametrize("word", ["cat", " cat", "xylophonist", " xylophonist"])
def test_bad_words_cannot_be_completed(word):
    *leading, last = real_vocabulary().encode(word)
    sequence = using("bad_words", generated=leading, words=[word.strip()])
    assert next_id(real_sampler(), preferring(last, 100), sequence) == 100
    unrelated = using("bad_words", generated=leading, words=["dog"])
    assert next_id(real_sampler(), preferring(last, 100), unrelated) == last


@pytest.mark.parametrize("include_prompt", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_ngram_repeats(size, include_prompt):
    logits = preferring(*range(10), vocab_size=40)
    sequence = using("no_repeat_ngram", [0, 0, 0], ngram_size=size, include_prompt=include_prompt)
    generated = generate(plain_sampler(40), logits, sequence, 25)
    tokens = sequence.tokens[3 - size :] if include_prompt else generated
    ngrams = list(zip(*(tokens[start:] for start in range(size)), strict=False))
    assert len(set(ngrams)) == len(ngrams)
    assert generated[0] == (1 if include_prompt else 0)
