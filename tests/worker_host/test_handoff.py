"""Whole requests through real ranks, against fp32 transformers."""

import asyncio
import random

import pytest
from tokenizers import Tokenizer

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import fetch_model
from engine_core.ops.cpu.backend import CpuOps
from tests.support import oracle
from tests.support.cluster import Answer, cluster, make_request, until_idle
from tests.support.tiny_models import REAL_MODEL, VOCAB_SIZE, make_tiny_model

TOLERANCE = 0.02
TEXT = (
    "The lighthouse keeper wrote down the wind, the tide and every passing ship, and in the "
    "spring of 1874 the entries stop for nine days. Nobody in the village could say why. "
)


def assert_matches_oracle(folder, prompt, answer):
    for tokens in answer.tokens:
        rows = oracle.logprobs(folder, prompt + [token.id for token in tokens])[len(prompt) - 1 :]
        expected = [row[token.id].item() for row, token in zip(rows, tokens, strict=False)]
        assert [token.logprob for token in tokens] == pytest.approx(expected, abs=TOLERANCE)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


async def check_edges(folder, tokens, transport):
    window = ModelConfig.load(folder).sliding_windows[0]
    async with cluster(folder, transport=transport) as router:
        chunk = CpuOps.chunk_tokens
        for length in (1, 15, 16, 17, chunk - 1, chunk, chunk + 1, 2 * chunk + 5):
            prompt = tokens[:length]
            request = make_request(prompt, return_logprob=True, cache_salt=str(length))
            cold = await Answer(router, request)
            warm = await Answer(router, request)
            behind = max(length - length % PAGE_TOKENS + 1 - window, 0) if window else 0
            moved = length - behind // PAGE_TOKENS * PAGE_TOKENS
            assert (cold.prompt.cached_tokens, cold.route.transferred_tokens) == (0, moved)
            assert cold.route.transport == transport
            assert warm.prompt.cached_tokens == (length - 1) // PAGE_TOKENS * PAGE_TOKENS
            assert warm.route.transferred_tokens == length % PAGE_TOKENS
            assert_matches_oracle(folder, prompt, cold)
            assert_matches_oracle(folder, prompt, warm)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_real_model_on_page_and_chunk_edges(transport):
    folder = fetch_model(REAL_MODEL)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT * 12).ids
    asyncio.run(check_edges(folder, tokens, transport))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_each_family_on_page_and_chunk_edges(family, transport, tmp_path):
    asyncio.run(check_edges(make_tiny_model(family, tmp_path), random_prompt(600), transport))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("llama"))


def test_forks_share_one_prefill_and_equal_separate_requests(tiny):
    async def check():
        async with cluster(tiny) as router:
            prompt = random_prompt(37)
            forked = await Answer(router, make_request(prompt, 20, {"n": 3}, return_logprob=True))
            assert forked.route.transferred_tokens == 37
            assert_matches_oracle(tiny, prompt, forked)
            for choice in range(3):
                alone = await Answer(router, make_request(prompt, 20, {"seed": 1 + choice}))
                assert alone.ids() == forked.ids(choice)

    asyncio.run(check())


def test_a_later_turn_computes_only_its_new_tokens(tiny):
    async def check():
        async with cluster(tiny, disaggregate="never") as router:
            opening = random_prompt(30)
            first = await Answer(router, make_request(opening, 12))
            prompt = opening + first.ids() + random_prompt(9)
            later = await Answer(router, make_request(prompt, return_logprob=True))
            assert later.prompt.cached_tokens == 41
            assert_matches_oracle(tiny, prompt, later)

    asyncio.run(check())


@pytest.mark.parametrize("disaggregate", ["always", "never"])
def test_a_pool_too_small_for_the_load_still_gives_every_token(tiny, disaggregate):
    async def check():
        async with cluster(tiny, disaggregate=disaggregate, kv_cache_tokens=160) as router:
            prompts = [random_prompt(20 + seed, seed) for seed in range(10)]
            answers = [Answer(router, make_request(p, 100, return_logprob=True)) for p in prompts]
            for prompt, answer in zip(prompts, answers, strict=True):
                await answer
                assert len(answer.ids()) == 100 and answer.route.attempts == 1
                assert_matches_oracle(tiny, prompt, answer)

    asyncio.run(check())


def test_cancelling_at_any_moment_frees_both_legs(tiny):
    async def check():
        rng = random.Random(0)
        async with cluster(tiny, transport="tcp") as router:
            reference = await Answer(router, make_request(random_prompt(50), 30))
            for seed in range(300):
                answer = Answer(router, make_request(random_prompt(300, seed), 1500))
                await asyncio.sleep(rng.choice([0, 0.001, 0.003, 0.01]))
                answer.handle.cancel()
            await until_idle(router)
            assert not router.rooms() and not router.busy
            again = await Answer(router, make_request(random_prompt(50), 30))
            assert again.ids() == reference.ids()

    asyncio.run(check())
