import pytest
import torch
from tokenizers import Tokenizer

from engine_core.batch import Batch, Sequence, Span
from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import fetch_model
from engine_core.runner.engine import Engine
from tests.support import oracle
from tests.support.rig import (
    EVERYTHING,
    PAGES,
    VARIANTS,
    Rig,
    assert_matches_oracle,
    prompt_of,
    tokens_of,
)
from tests.support.tiny_models import REAL_MODEL, make_tiny_model
from wire_protocol.errors import StartupError


@pytest.fixture
def rig(tmp_path):
    return Rig(make_tiny_model("llama", tmp_path))


@pytest.mark.parametrize("reference", [False, True], ids=["kernels", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers(variant, reference, tmp_path):
    family, overrides = VARIANTS[variant]
    rig = Rig(make_tiny_model(family, tmp_path, **overrides), reference=reference)
    lengths = (1, 15, 16, 17, 127, 129, 300)
    sequences = [rig.sequence(prompt_of(length), **EVERYTHING) for length in lengths]
    all_results = rig.finish(sequences, new_tokens=4, chunks=(1, 15, 16, 17, 32, 70))
    for sequence, results in zip(sequences, all_results, strict=True):
        assert len(tokens_of(results)) == len(sequence.tokens) - 1
        assert_matches_oracle(tmp_path, sequence, tokens_of(results), tolerance=0.015)


def test_the_real_model_matches_transformers():
    rig = Rig(fetch_model(REAL_MODEL))
    tokenizer = Tokenizer.from_file(str(rig.folder / "tokenizer.json"))
    text = "<|im_start|>user\n" + "".join(f"{n} squared is {n * n}. " for n in range(18))
    prompt = tokenizer.encode(text).ids
    sequences = [rig.sequence(prompt[:length], **EVERYTHING) for length in (15, 145)]
    for sequence, results in zip(sequences, rig.finish(sequences, 6, chunks=(47, 48)), strict=True):
        assert_matches_oracle(rig.folder, sequence, tokens_of(results), tolerance=0.02)

    # The first position is the hardest, as the last layers cancel a huge activation there.
    vocabulary = list(range(tokenizer.get_vocab_size()))
    firsts = [rig.sequence([token], token_ids_logprob=vocabulary) for token in range(1, 9000, 500)]
    for sequence, (result,) in zip(firsts, rig.finish(firsts, 1), strict=True):
        expected = oracle.logprobs(rig.folder, sequence.tokens[:1])[0]
        assert (torch.tensor(result.drawn[0].probed) - expected).abs().max() < 0.02


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_results_do_not_depend_on_chunks_neighbours_or_threads(family, tmp_path):
    make_tiny_model(family, tmp_path)
    rig = Rig(tmp_path)
    [alone] = rig.finish([rig.sequence(prompt_of(290), **EVERYTHING)], new_tokens=5)
    rig = Rig(tmp_path, threads=3)
    sequences = [rig.sequence(prompt_of(length), **EVERYTHING) for length in (40, 290, 3, 200)]
    crowded = rig.finish(sequences, new_tokens=5, chunks=(1, 2, 5, 33))[1]
    assert tokens_of(crowded) == tokens_of(alone)


@pytest.mark.parametrize("start", [-1, 0, 15, 16, 17, 68, 69, 70])
def test_scoring_starts_after_logprob_start_len(rig, start):
    sequence = rig.sequence(prompt_of(70), return_logprob=True, logprob_start_len=start)
    [results] = rig.finish([sequence], new_tokens=2, chunks=(16,))
    scored = [token.id for result in results for token in result.scored]
    assert scored == (prompt_of(70)[start + 1 :] if start >= 0 else [])
    assert_matches_oracle(rig.folder, sequence, tokens_of(results), tolerance=0.015)


def test_a_recomputed_sequence_reports_its_prompt_no_more(rig):
    sequence = rig.sequence(prompt_of(20), return_hidden_states=True, **EVERYTHING)
    sequence.tokens += [7, 8]
    [[result]] = rig.finish([sequence], new_tokens=3)
    assert (result.scored, result.hidden) == ([], [])
    assert_matches_oracle(rig.folder, sequence, result.drawn, tolerance=0.015)


def test_hidden_states_match_transformers(rig):
    sequence = rig.sequence(prompt_of(37), return_hidden_states=True)
    _, results = rig.finish([rig.sequence(prompt_of(50)), sequence], 3, chunks=(16,))
    expected = oracle.hidden_states(rig.folder, sequence.tokens[:-1])
    prompt = torch.tensor([state for result in results for state in result.hidden])
    drawn = torch.tensor([token.hidden for token in tokens_of(results)])
    torch.testing.assert_close(prompt, expected[:37], atol=0.01, rtol=0)
    torch.testing.assert_close(drawn, expected[36:], atol=0.01, rtol=0)


def test_input_embeds_stand_for_the_prompt(rig):
    prompt = prompt_of(21)
    embeds = oracle.embeddings(rig.folder, prompt).tolist()
    plain = rig.sequence(prompt, return_logprob=True)
    embedded = rig.sequence([0] * 21, input_embeds=embeds, return_logprob=True)
    first, second = map(tokens_of, rig.finish([plain, embedded], new_tokens=4, chunks=(8,)))
    assert [token.id for token in second] == [token.id for token in first]
    assert [token.logprob for token in second] == pytest.approx(
        [t.logprob for t in first], abs=1e-4
    )


def test_a_fork_continues_from_its_copied_page(rig):
    parent = rig.sequence(prompt_of(20), return_logprob=True)
    rig.finish([parent], new_tokens=1)
    pages = [parent.pages[0], rig.free.pop()]
    fork = Sequence(parent.request, list(parent.tokens), 20, pages=pages, computed=20)
    batch = Batch([rig.span(parent, 1), rig.span(fork, 1)], copies=[(parent.pages[1], pages[1])])
    of_parent, of_fork = rig.runner.run(batch)
    assert of_fork.drawn == of_parent.drawn != []


def test_an_overflow_fails_only_its_own_request(rig):
    bad = rig.sequence([0, 0], input_embeds=[[1.0] * 64, [torch.inf] * 64])
    good = rig.sequence(prompt_of(9), return_logprob=True)
    failed, passed = rig.runner.run(Batch([rig.span(bad, 2), rig.span(good, 9)]))
    assert (failed.error.status, failed.error.field, failed.drawn) == (400, "input_embeds", [])
    good.tokens.append(passed.drawn[0].id)
    assert_matches_oracle(rig.folder, good, passed.drawn, tolerance=0.015)


def test_a_span_waits_for_its_grammar_and_then_obeys_it(rig):
    sequence = rig.sequence(prompt_of(5), params={"regex": "Q+"})
    batch = Batch([rig.span(sequence, 5)])
    while (result := rig.runner.run(batch)[0]).retry_after:
        assert result.drawn == []
        result.retry_after.result(timeout=60)
    tokenizer = Tokenizer.from_file(str(rig.folder / "tokenizer.json"))
    assert tokenizer.decode([result.drawn[0].id]) == "Q"


def test_only_a_sequences_own_pages_are_written(rig):
    sequence = rig.sequence(prompt_of(40))
    rig.finish([sequence], new_tokens=2)
    written = (~rig.runner.pool.tensor.isnan()).flatten(1).any(1).nonzero().flatten().tolist()
    assert written == sorted(sequence.pages)


def test_a_page_outside_the_pool_is_refused(rig):
    sequence = rig.sequence([1])
    sequence.pages = [PAGES]
    with pytest.raises(IndexError):
        rig.runner.run(Batch([Span(sequence, 0, 1, draws=1)]))


def test_the_fingerprint_follows_weights_and_config_but_not_files(tmp_path):
    def fingerprint(name, pages=2, **overrides):
        folder = make_tiny_model("llama", tmp_path / name, **overrides)
        return Engine(folder, ModelConfig.load(folder), pages).fingerprint

    assert fingerprint("plain") == fingerprint("sharded", pages=5, shards=2)
    assert fingerprint("plain") != fingerprint("other", seed=1)
    assert fingerprint("plain") != fingerprint("rope", rope_theta=500.0)


def test_an_unknown_device_is_refused(tmp_path):
    make_tiny_model("llama", tmp_path)
    with pytest.raises(StartupError, match="tpu"):
        Engine(tmp_path, ModelConfig.load(tmp_path), 2, device="tpu")
