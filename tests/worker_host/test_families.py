"""Each family through a handoff and the loss of its decode rank, and split over processes."""

import asyncio
import threading

import pytest

from tests.support import rig
from tests.support.cluster import Answer, cluster, make_request
from tests.worker_host.distributed.test_tp_group import group_on_threads
from tests.worker_host.test_handoff import assert_matches_oracle, random_prompt
from wire_protocol.ranks import Role


@pytest.mark.parametrize(
    "variant",
    [
        *("gemma3", "gemma4-moe", "gemma4-small", "glm4", "gpt-oss", "granite-hybrid"),
        *("granite-moe-shared", "minimax-m2", "ministral3", "phi4-longrope", "smollm3"),
    ],
)
def test_a_stream_is_handed_off_and_outlives_its_decode_rank(variant, tmp_path):
    folder, prompt = rig.make_variant(variant, tmp_path), random_prompt(70)
    stops = {role: threading.Event() for role in Role}

    class Interrupted(Answer):
        def on_token(self, *token):
            super().on_token(*token)
            if len(self.ids()) == 5:
                self.handed_off = self.route.transferred_tokens
                stops[Role.DECODE].set()

    async def check():
        async with cluster(folder, stops=stops) as router:
            answer = await Interrupted(router, make_request(prompt, 400, return_logprob=True))
            assert answer.handed_off
            assert (answer.route.attempts, answer.route.decode_worker) == (2, "prefill-0")
            assert_matches_oracle(folder, prompt, answer)

    asyncio.run(check())


@pytest.mark.parametrize(
    ("variant", "dp_size", "tp_size"),
    [
        ("gemma3", 1, 2),
        ("gemma4-moe", 2, 2),
        ("gemma4-small", 1, 4),
        ("glm4", 1, 2),
        ("granite-moe-shared", 2, 2),
        ("minimax-m2", 1, 4),  # with more shards than KV heads
        ("phi3-window", 1, 4),
    ],
)
def test_shards_together_match_transformers(variant, dp_size, tp_size, tmp_path):
    folder = rig.make_variant(variant, tmp_path)
    with group_on_threads(folder, "cpu", dp_size, tp_size) as ((busy, *idle), threads):
        serving = threads.submit(lambda: [other.runner.serve_experts() for other in idle * 4])
        sequence = busy.sequence(rig.prompt_of(40), return_logprob=True)
        [results] = busy.finish([sequence], 3, chunks=(20,))
        serving.result()
    rig.assert_matches_oracle(folder, sequence, rig.tokens_of(results), tolerance=0.02)
