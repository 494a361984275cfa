"""Ranks of several processes, over gloo, against fp32 transformers."""

import asyncio
import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from engine_core.batch import Batch
from engine_core.config.model import ModelConfig
from engine_core.distributed.sharding import Shard
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from tests.support import oracle
from tests.support.cluster import Answer, cluster, make_request, until
from tests.support.rig import PAGES, Rig, assert_matches_oracle, prompt_of, tokens_of
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import RankError
from wire_protocol.ranks import RankSettings, Role
from wire_protocol.request import Address
from worker_host.distributed import tp_group, tp_processes
from worker_host.loading import load_engine


async def check_answers(folder, router, pins):
    """`pins` has the (prefill, decode) ranks of requests that run together."""
    prompts = [prompt_of(17 + 45 * index) for index in range(len(pins))]
    answers = [
        Answer(
            router,
            make_request(
                prompt,
                20,
                {"n": 2},
                return_logprob=True,
                disagg_prefill_dp_rank=prefill,
                data_parallel_rank=decode,
            ),
        )
        for prompt, (prefill, decode) in zip(prompts, pins, strict=True)
    ]
    for prompt, pin, answer in zip(prompts, pins, answers, strict=True):
        route = (await answer).route
        assert (route.prefill_dp_rank, route.decode_dp_rank, route.attempts) == (*pin, 1)
        assert route.transferred_tokens
        for tokens in answer.tokens:
            ids = [token.id for token in tokens]
            rows = oracle.logprobs(folder, prompt + ids[:-1])[len(prompt) - 1 :]
            expected = rows[range(20), ids].tolist()
            assert [token.logprob for token in tokens] == pytest.approx(expected, abs=0.02)


def test_pools_of_unequal_tensor_parallelism(tmp_path):
    folder = make_tiny_model(
        "llama", tmp_path, attention_bias=True, mlp_bias=True, intermediate_size=71
    )

    async def check():
        pools = {Role.PREFILL: {"tp_size": 1}, Role.DECODE: {"tp_size": 4}}  # two KV heads
        async with cluster(folder, pools=pools) as router:
            await check_answers(folder, router, [(0, 0)] * 2)
            await router.flush_cache()
            router.set_role("prefill-0", Role.DECODE)
            router.set_role("decode-0", Role.PREFILL)
            await until(lambda: router.links())
            await check_answers(folder, router, [(0, 0)])

    asyncio.run(check())


def test_experts_are_shared_between_busy_and_idle_ranks(tmp_path):
    folder = make_tiny_model("qwen3_moe", tmp_path, norm_topk_prob=True)

    async def check():
        pools = {Role.PREFILL: {"tp_size": 2}, Role.DECODE: {"dp_size": 3}}
        async with cluster(folder, pools=pools) as router:
            await check_answers(folder, router, [(0, 2)])
            await check_answers(folder, router, [(0, 1), (0, 0), (0, 1)])

    asyncio.run(check())


def test_both_pools_on_the_cuda_path(emulated_gpu, tmp_path, monkeypatch):
    folder = make_tiny_model("llama", tmp_path, num_hidden_layers=1)
    page_bytes, sampling = 2048, 4 * 4 * 259 * 4
    monkeypatch.setattr(emulated_gpu, "memory", sampling + 4 * page_bytes)

    async def check():
        measured = {role: {"kv_cache_tokens": None, "max_num_seqs": 4} for role in Role}
        async with cluster(folder, pools=measured, device="cuda", transport="cuda-ipc") as router:
            assert router.context_length == 64
            prompts = [prompt_of(14), prompt_of(3)]
            answers = [Answer(router, make_request(p, 6, return_logprob=True)) for p in prompts]
            for prompt, answer in zip(prompts, answers, strict=True):
                assert (await answer).route.transport == "cuda-ipc"
                whole = SimpleNamespace(tokens=prompt + answer.ids())
                assert_matches_oracle(folder, whole, answer.tokens[0], tolerance=0.05)

    asyncio.run(check())


def settings_for(folder, **fields):
    fields = {"kv_cache_tokens": 64, "threads": 1} | fields
    nobody = Address("127.0.0.1", 0)
    return RankSettings(model=str(folder), group="g", role=Role.DECODE, router=nobody, **fields)


def test_a_fault_that_only_a_follower_finds_stops_the_start(tmp_path):
    path = make_tiny_model("llama", tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights[name := sorted(weights)[1]].fill_(float("nan"))  # the second shard checks this one
    save_file(weights, path)
    with tp_processes.start_process(settings_for(tmp_path, tp_size=2), b"secret") as leader:
        assert f"{name} has values that do not fit" in tp_processes.why_ended(leader)


@contextlib.contextmanager
def group_on_threads(folder, device, dp_size, tp_size):
    """Yields a rig for each rank. Unlike processes, threads can share an emulated GPU."""
    rendezvous = os.memfd_create("rendezvous")
    whole = settings_for(folder, dp_size=dp_size, tp_size=tp_size)
    config = ModelConfig.load(folder)

    def start(settings):
        tp_sockets = settings.tp_sockets
        shard = Shard(tp_sockets.tp_rank, tp_size, settings.dp_rank, dp_size)
        engine = Engine(
            folder, config, PAGES, device, shard=shard, rendezvous=tp_sockets.rendezvous
        )
        if not shard.leads:
            threading.Thread(target=follow, args=(engine, tp_sockets), daemon=True).start()
            return None
        return Rig(folder, runner=Runner(engine, 1, tp_group.SocketTpGroup(tp_sockets, shard)))

    def follow(engine, tp_sockets):
        follower = tp_group.Follower(engine, tp_group.Connection(tp_sockets.shards[0][0]), 1)
        with contextlib.suppress(EOFError):
            while True:
                follower.follow_step()

    with ThreadPoolExecutor(dp_size * tp_size) as threads:
        rigs = threads.map(start, tp_processes._divide(whole, f"/proc/self/fd/{rendezvous}"))
        yield [rig for rig in rigs if rig], threads


def test_shards_run_ahead_together_on_the_cuda_path(emulated_gpu, tmp_path):
    folder = make_tiny_model("qwen2", tmp_path, num_hidden_layers=1)
    with group_on_threads(folder, "cuda", 1, 2) as ([rig], _):
        sequence = rig.sequence(prompt_of(14), return_logprob=True)
        [results] = rig.finish([sequence], 5, chunks=(8,))
    assert_matches_oracle(folder, sequence, tokens_of(results), tolerance=0.05)


@pytest.mark.parametrize(("device", "tp_size"), [("cpu", 2), ("cuda", 1)])
def test_ranks_with_any_mix_of_work_step_together(device, tp_size, request, tmp_path):
    if device == "cuda":
        request.getfixturevalue("emulated_gpu")
    folder = make_tiny_model("mixtral", tmp_path)
    with group_on_threads(folder, device, 2, tp_size) as ((busy, other), threads):
        sequences = [busy.sequence(prompt_of(n), return_logprob=True) for n in (6, 2)]
        late = other.sequence(prompt_of(4), return_logprob=True)

        def idle_then_busy():
            other.runner.serve_experts()
            [results] = other.finish([late], 2)
            other.runner.serve_experts()
            return results

        joined = threads.submit(idle_then_busy)
        results = busy.finish(sequences, 3, chunks=(3,))
        for sequence, own in zip([*sequences, late], [*results, joined.result()], strict=True):
            assert_matches_oracle(folder, sequence, tokens_of(own), tolerance=0.05)


def test_a_rank_that_does_not_join_ends_the_group(tmp_path, monkeypatch):
    with group_on_threads(make_tiny_model("mixtral", tmp_path), "cpu", 2, 1) as ((rig, _), _):
        monkeypatch.setattr(tp_group, "COLLECTIVE_SECONDS", 0.1)
        with pytest.raises(RankError, match="rank 1 did not join"):
            rig.runner.run(Batch([rig.span(rig.sequence([1]), 1)]))


def test_dummy_weights_need_only_a_config_and_ranks_agree_on_them(tmp_path):
    (make_tiny_model("qwen3_moe", tmp_path) / "model.safetensors").unlink()
    settings = settings_for(tmp_path, dummy_weights=True, kv_cache_tokens=PAGES * 16)
    outputs = []
    for _ in range(2):
        rig = Rig(tmp_path, runner=Runner(load_engine(settings)))
        [results] = rig.finish([rig.sequence(prompt_of(9), return_logprob=True)], 8)
        outputs.append(tokens_of(results))
    assert outputs[0] == outputs[1] and len({token.id for token in outputs[0]}) > 1
