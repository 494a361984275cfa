"""Guesses change how many steps an answer takes, and nothing else about it."""

import json
import random
import shutil
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from engine_core.batch import Batch
from engine_core.distributed.sharding import Shard
from engine_core.runner.engine import Engine
from tests.support.lone_rank import LoneRank, settings_of
from tests.support.rig import Rig, prompt_of
from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE, make_tiny_model
from worker_host.distributed.tp_processes import start_process
from worker_host.loading import load_draft_engine

FEW = {"logit_bias": {"70": 12, "71": 12}}  # so that answers repeat themselves
DESCRIBED = {"return_logprob": True, "top_logprobs_num": 2, "return_hidden_states": True}

CASES = {
    "greedy": (FEW | {"temperature": 0}, DESCRIBED),
    "filtered": (FEW | {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01}, DESCRIBED),
    "choices": (FEW | {"n": 3}, {}),
    "penalties": (FEW | {"frequency_penalty": 0.1, "repetition_penalty": 1.05}, {}),
    "window": (FEW | {"presence_penalty": 1.0, "penalty_window": 2}, {}),
    "grammar": ({"regex": "(abc[de]){9}", "ignore_eos": False}, {}),
    "stop token": ({"regex": "(ab){9}c(ab)*", "stop_token_ids": [69]}, {}),
    "min tokens": (
        {
            "logit_bias": {"70": 20, str(EOS_TOKEN_ID): 40},
            "min_new_tokens": 21,
            "ignore_eos": False,
        },
        {},
    ),
    "processor": (
        FEW | {"custom_params": {"ngram_size": 5}},
        {"custom_logit_processor": "no_repeat_ngram"},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("guesser", ["lookup", "overlapped lookup", "model"])
@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_the_same_to_the_last_bit(folder, tmp_path, case, guesser):
    draft = None
    if guesser == "model":  # a bad one, with a larger vocabulary
        draft = make_tiny_model("qwen3", tmp_path, vocab_size=VOCAB_SIZE + 99)
    plain, guessing = LoneRank(folder, 0), LoneRank(folder, 8, draft, overlap="overlap" in guesser)
    sampling, fields = CASES[case]
    for seed in range(3):
        request = prompt_of(5 + 13 * seed), 60, sampling | {"seed": seed}
        assert guessing.answer(*request, **fields) == plain.answer(*request, **fields)
    counts = guessing.drafting.counts
    assert counts.guessed > counts.accepted > 0 or counts.accepted > 20
    assert bool(guessing.asks) == bool(draft)


def test_a_twin_of_the_model_guesses_even_its_random_draws(folder):
    rank, prompt = LoneRank(folder, 8, folder), prompt_of(100)
    answer = rank.answer(prompt, 80, {"top_k": 50})
    assert answer == LoneRank(folder, 0).answer(prompt, 80, {"top_k": 50})
    rank.asks.clear()
    rank.answer([*prompt, *(token.id for _, _, token, _ in answer), 5], 30, {})
    assert rank.asks[0].start >= 160, "the next turn does not reuse the draft model's KV"
    assert rank.drafting.counts.accepted == rank.drafting.counts.guessed > 80


@pytest.mark.parametrize("flaw", ["short", "broken"])
def test_a_draft_model_that_cannot_answer_leaves_the_stream_to_lookup(folder, tmp_path, flaw):
    positions = 32 if flaw == "short" else 2048
    draft = make_tiny_model("llama", tmp_path, max_position_embeddings=positions)
    rank, request = LoneRank(folder, 8, draft), (prompt_of(40), 60, FEW)
    if flaw == "broken":
        rank.draft_model.runner.run = lambda batch: 1 / 0
    assert rank.answer(*request) == LoneRank(folder, 0).answer(*request)
    assert len(rank.asks) == 1 and rank.drafting.counts.accepted


def test_a_draft_model_is_on_the_gpu_of_its_rank(emulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "_capture", lambda self: None)  # which is slow to emulate
    folder = str(make_tiny_model("llama", tmp_path, num_hidden_layers=1))
    second_rank = SimpleNamespace(
        pool=SimpleNamespace(pages=2), process_groups=SimpleNamespace(shard=Shard(0, 2, 1, 2))
    )
    draft = load_draft_engine(settings_of(device="cuda", draft_model=folder), second_rank)
    assert draft.pool.gpu.uuid == emulated_gpu(2).uuid


def test_a_child_process_finds_a_draft_model_by_its_relative_path(tmp_path, monkeypatch):
    (tmp_path / "draft").mkdir()
    monkeypatch.chdir(tmp_path)
    echo = partial(subprocess.Popen, ["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: echo())
    sent, _ = start_process(settings_of(draft_model="./draft"), b"").communicate()
    assert json.loads(sent)[0]["draft_model"] == str(tmp_path / "draft")


def test_a_wrong_guess_that_overflows_fails_nothing(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(folder / "model.safetensors")
    embeddings = weights["model.embed_tokens.weight"]
    embeddings[:, 0], embeddings[9, 0] = 0, 100
    weights["model.layers.0.self_attn.v_proj.weight"][0, 0] = 60_000
    save_file(weights, tmp_path / "model.safetensors")
    rig = Rig(tmp_path)
    rig.runner.pool.scales(0).fill_(1)  # or start-up would have made room for it
    spoiled, sound = rig.sequence([4, 9]), rig.sequence([4, 5], {"temperature": 0})
    rig.finish([sound], 1)
    spans = [rig.span(spoiled, 2), rig.span(sound, 1)]
    spans[1].draft = [9]
    failed, result = rig.runner.run(Batch(spans))
    assert failed.error and not result.error and len(result.drawn) == 1


@pytest.mark.parametrize("guesser", ["lookup", "model"])
def test_on_a_gpu_the_answer_is_the_same_with_drafts(gpu, tmp_path, guesser):
    folder = make_tiny_model("llama", tmp_path, num_hidden_layers=1)
    guessing = LoneRank(folder, 3, folder if guesser == "model" else None, "cuda", overlap=True)
    prompt, sampling = random.Random(0).choices(range(50), k=4), FEW if guesser == "lookup" else {}
    answer = guessing.answer(prompt, 20, sampling)
    assert answer == LoneRank(folder, 0).answer(prompt, 20, sampling)
    assert guessing.drafting.counts.accepted
