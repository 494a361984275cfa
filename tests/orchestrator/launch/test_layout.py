import math
import random
from types import SimpleNamespace

import pytest

from engine_core.config.cache_spec import CacheSpec
from orchestrator.launch.hardware import Machine
from orchestrator.launch.layout import GIB, CpuShare, RayNode
from orchestrator.launch.plan import plan_cluster, plan_machine
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError

DENSE = {"heads": 8, "sliding_windows": [None], "experts": None}
SMALL = SimpleNamespace(
    **DENSE, max_positions=8192, cache_specs=[CacheSpec(2, 64)] * 45, weight_bytes=GIB // 4
)
LARGE = SimpleNamespace(
    **DENSE, max_positions=131_072, cache_specs=[CacheSpec(2, 128)] * 128, weight_bytes=15 * GIB
)


def plan(cores=2, smt=1, memory=64 * GIB, quota=math.inf, config=SMALL, **options):
    topology = tuple(tuple(range(core, cores * smt, cores)) for core in range(cores))
    return plan_machine(
        ServeSettings(model="m", **options), config, Machine(topology, memory, quota)
    )


def shares(layout):
    return [share for group in layout.groups for share in group.ranks]


def test_two_cores_make_one_worker_in_each_pool():
    layout = plan()
    assert [(group.id, group.ranks) for group in layout.groups] == [
        ("prefill-0", (CpuShare(1, (0,)),)),
        ("decode-0", (CpuShare(1, (1,)),)),
    ]
    assert (layout.kv_cache_tokens, layout.context_length) == (65_536, 8192)


def test_with_no_prefill_pool_decode_takes_the_whole_machine():
    layout = plan(prefill=0)
    assert [(g.id, g.ranks) for g in layout.groups] == [("decode-0", (CpuShare(2, (0, 1)),))]
    assert len(plan(cores=48, prefill=0).groups) == 3


def test_the_pools_may_differ():
    layout = plan(prefill=2, dp_size=3, prefill_dp_size=1)
    sizes = {group.id: len(group.ranks) for group in layout.groups}
    assert sizes == {"prefill-0": 1, "prefill-1": 1, "decode-0": 3}


def test_a_large_machine_gets_as_many_groups_as_its_memory_holds():
    assert len(plan(cores=128).groups) == 8
    assert len(plan(cores=128, config=LARGE).groups) == 2


def test_ranks_share_a_core_only_when_cores_run_out():
    draws = random.Random(0)
    for _ in range(300):
        cores, smt = draws.randint(1, 24), draws.randint(1, 2)
        layout = plan(cores, smt, prefill=draws.randint(1, 6), decode=draws.randint(1, 6))
        cpus = [cpu for share in shares(layout) for cpu in share.cores]
        threads = [share.threads for share in shares(layout)]
        assert min(threads) >= max(1, max(threads) - 1)
        assert sum(threads) == len(cpus) >= cores - 1
        assert len({cpu % cores for cpu in cpus}) == min(len(cpus), cores)
        assert len(set(cpus)) == min(len(cpus), cores * smt)


def test_a_cpu_quota_limits_threads_and_pins_nothing():
    assert shares(plan(cores=64, quota=4.5)) == [CpuShare(2), CpuShare(2)]


def test_the_default_pool_leaves_memory_free_unless_a_length_needs_it():
    layout = plan(memory=40 * GIB, config=LARGE)
    assert layout.kv_cache_tokens == layout.context_length == 19_456
    assert plan(memory=40 * GIB, config=LARGE, max_model_len=30_001).kv_cache_tokens == 30_016


def test_the_context_is_what_whole_pages_hold():
    assert plan(kv_cache_tokens=1000).context_length == 992
    assert plan(kv_cache_tokens=1000, max_model_len=100).context_length == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 9000}, "more than the model's 8192"),
        ({"max_model_len": 1000, "kv_cache_tokens": 1000}, "KV pool of 992 tokens"),
        ({"kv_cache_tokens": 15}, "at least one page"),
        ({"kv_cache_tokens": 10**7}, "Not enough memory"),
        ({"config": LARGE, "memory": 16 * GIB}, "needs 15.2 GiB for the model"),
        ({"prefill": 200}, "Not enough memory"),
        ({"quantization": "fp8"}, "fp8 does not run on a CPU"),
    ],
)
def test_what_cannot_fit_is_refused(options, message):
    with pytest.raises(StartupError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("cpus", "threads"), [([0, 8, 8], 4), ([12], 3), ([2, 64], 16), ([1], 1), ([0], 1)]
)
def test_on_a_cluster_ranks_are_as_wide_as_lets_each_group_fit_a_node(cpus, threads):
    nodes = [RayNode(count, 32 * GIB) for count in cpus]
    layout = plan_cluster(ServeSettings(model="m", dp_size=2), SMALL, nodes)
    assert shares(layout) == [CpuShare(threads)] * 4


def test_each_pool_is_held_to_the_memory_of_its_own_shards():
    def tokens(nodes=(), **options):
        return plan_cluster(ServeSettings(model="m", **options), SMALL, nodes).kv_cache_tokens

    fitting = pytest.approx(GIB / 4 / 23_040, abs=16)
    assert tokens(prefill_memory_gib=1) == fitting != tokens()
    assert tokens([RayNode(4, 64 * GIB)], decode_memory_gib=1) == fitting
    assert tokens(decode_memory_gib=1, prefill_memory_gib=8) == fitting
    with pytest.raises(StartupError, match=r"and has 0\.5 GiB"):
        tokens(decode_memory_gib=0.5)
    with pytest.raises(StartupError, match="only to CPUs"):
        tokens(decode_memory_gib=1, device="cuda")
