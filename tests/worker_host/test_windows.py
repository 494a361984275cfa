"""Models with sliding windows, through real ranks and against fp32 transformers."""

import asyncio

import pytest

from tests.support.cluster import Answer, cluster, make_request
from tests.support.lone_rank import LoneRank
from tests.support.rig import VARIANTS
from tests.support.tiny_models import make_tiny_model
from tests.worker_host.test_handoff import assert_matches_oracle, random_prompt
from tests.worker_host.test_overlap import serve
from wire_protocol.ranks import Role

MODELS = {
    "gemma4-small": VARIANTS["gemma4-small"],  # Its layers differ in shape, and some share KV.
    "gpt-oss": ("gpt_oss", {}),
    "mistral": ("mistral", {}),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    family, keys = MODELS[request.param]
    return make_tiny_model(family, tmp_path_factory.mktemp("m"), **keys)


def test_a_prompt_longer_than_the_pool_is_handed_off_reused_and_recovered(folder):
    async def check():
        async with cluster(folder, kv_cache_tokens=384, context_length=2048) as router:
            assert router.context_length >= 500
            prompt = random_prompt(400)
            cold = await Answer(router, make_request(prompt, 50, {"n": 2}, return_logprob=True))
            assert_matches_oracle(folder, prompt, cold)
            assert cold.route.transport and not cold.route.preemptions

            prompt = prompt[:390] + random_prompt(30, seed=1)
            warm = await Answer(router, make_request(prompt, 20, return_logprob=True))
            assert warm.prompt.cached_tokens == 384
            assert_matches_oracle(folder, prompt, warm)

            prompt = random_prompt(70, seed=2)
            moved = Answer(router, make_request(prompt, 400, return_logprob=True))
            listen = moved.on_token

            def drain_midway(*token):
                listen(*token)
                if len(moved.ids()) == 60:
                    asyncio.get_running_loop().call_soon(router.begin_drain, "decode-0")

            moved.on_token = drain_midway
            assert (await moved).route.decode_worker == "prefill-0"
            assert_matches_oracle(folder, prompt, moved)

    asyncio.run(check())


def test_layers_of_unlike_shapes_cross_between_unequal_tensor_parallelism(tmp_path):
    folder, prompt = make_tiny_model("gemma4_unified_text", tmp_path), random_prompt(150)

    async def check():
        async with cluster(folder, pools={Role.DECODE: {"tp_size": 2}}) as router:
            answer = await Answer(router, make_request(prompt, 30, return_logprob=True))
            assert answer.route.transport and answer.route.attempts == 1
            assert_matches_oracle(folder, prompt, answer)

    asyncio.run(check())


@pytest.mark.parametrize("guesser", ["overlapped lookup", "model"])
def test_drafts_and_overlap_change_no_bit(folder, tmp_path, guesser):
    draft = None
    if guesser == "model":
        draft = make_tiny_model("gemma3_text", tmp_path, seed=1)
    guessing = LoneRank(folder, 4, draft, overlap=not draft)
    assert serve(guessing, 1, longest=200) == serve(LoneRank(folder, 0), 1, longest=200)
    assert guessing.drafting.counts.guessed > guessing.drafting.counts.accepted > 0
