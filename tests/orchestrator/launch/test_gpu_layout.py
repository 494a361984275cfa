import json
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from engine_core.config.model import ModelConfig
from orchestrator.launch.hardware import Card, Machine, visible_gpus
from orchestrator.launch.layout import GIB, RayNode
from orchestrator.launch.plan import plan_cluster, plan_machine
from orchestrator.launch.rank_settings import rank_settings
from tests.support.server import serve, wait_until
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.request import Address

ROUTER = Address("127.0.0.1", 0)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return make_tiny_model("mixtral", tmp_path_factory.mktemp("mixtral"))


@pytest.fixture
def plan(mixtral):
    def plan(gpus, changes=None, **options):
        cards = tuple(Card(f"GPU-{index}", 80 * GIB, 60 * GIB) for index in range(gpus))
        machine = Machine(tuple((core,) for core in range(8)), 64 * GIB, gpus=cards)
        config = replace(ModelConfig.load(mixtral), **changes or {})
        settings = ServeSettings(model="m", **options)
        layout = plan_machine(settings, config, machine)
        return [
            s for group in layout.groups for s in rank_settings(settings, layout, group, ROUTER)
        ]

    return plan


def test_a_single_gpu_has_one_group_unless_both_pools_are_asked_for(plan):
    assert [(s.group, s.gpus, s.gpu_share) for s in plan(1)] == [("decode-0", ("GPU-0",), 0.75)]
    both = plan(1, prefill=1, decode=1)
    assert [(s.device, s.gpus, s.gpu_share) for s in both] == [("cuda", ("GPU-0",), 0.375)] * 2


def test_a_memory_limit_never_reaches_into_what_other_programs_hold(plan):
    assert [plan(1, gpu_memory_utilization=limit)[0].gpu_share for limit in (0.5, 0.9)] == [
        0.5,
        0.75,
    ]


def test_every_rank_is_told_the_options(plan):
    told = {"transport": "tcp", "quantization": "int8", "draft_tokens": 3, "draft_model": "d"}
    told |= {"max_num_seqs": 7, "max_num_batched_tokens": 96}
    for start in plan(0, load_format="dummy", max_model_len=99, **told):
        assert {name: getattr(start, name) for name in told} == told
        assert (start.dummy_weights, start.least_context) == (True, 99)


def test_groups_fill_the_gpus(plan):
    gpus = ["".join(uuid[-1] for uuid in start.gpus) for start in plan(7, prefill_tp_size=2)]
    assert gpus == ["01", "23", "4", "5", "6"]


def test_only_ranks_that_share_experts_start_together(plan):
    shared = plan(0, decode_dp_size=2, decode_tp_size=2)
    assert [(s.dp_size, s.tp_size, s.cores) for s in shared] == [
        (1, 1, (0, 1)),
        (2, 2, (2, 3, 4, 5, 6, 7)),
    ]
    dense = plan(3, {"experts": None}, decode_dp_size=2)
    assert [(s.dp_rank, s.dp_size) for s in dense] == [(0, 1), (0, 1), (1, 1)]


def test_the_cpu_is_the_default_without_a_gpu_and_can_be_asked_for(plan):
    assert {start.device for start in plan(0) + plan(2, device="cpu")} == {"cpu"}


@pytest.mark.parametrize(
    ("gpus", "options", "message"),
    [
        (0, {"device": "cuda"}, "needs an NVIDIA GPU"),
        (2, {"tp_size": 4}, "need 4 GPUs, one for each shard of each rank, and this machine has 2"),
        (1, {"prefill": 1, "decode": 2}, "need 3 GPUs"),
        (8, {"tp_size": 3}, "4 heads and 2 KV heads. Choose from 1, 2, 4."),
        (0, {"tp_size": 2, "dp_size": 3}, "more than the model's 4 experts"),
        (1, {"changes": {"vocab_size": 2**28}}, "needs 64.0 GiB for the model, and has 60.0"),
    ],
)
def test_what_cannot_be_placed_is_refused(plan, gpus, options, message):
    with pytest.raises(StartupError, match=message):
        plan(gpus, **options)


@pytest.mark.parametrize(("gpus", "each"), [([0, 0], 0), ([0, 1], 0.5), ([1, 1], 1)])
def test_a_shared_cluster_uses_its_gpus(mixtral, gpus, each):
    nodes = [RayNode(8, 32 * GIB, count) for count in gpus]
    layout = plan_cluster(ServeSettings(model="m", prefill=1), ModelConfig.load(mixtral), nodes)
    assert layout.gpus_per_shard == each


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "ab"), ("1,0", "ba"), ("GPU-b", "b"), ("", ""), ("-1", ""), ("1,7,0", "b")],
)
def test_cuda_visible_devices_is_honoured(visible, expected):
    cards = visible_gpus("GPU-a1, 81559, 81000\nGPU-b2, 81559, 2\n", visible)
    assert "".join(card.uuid[4] for card in cards) == expected


# In a process of its own, since a private cluster changes its process's environment.
PLACE_ON_FAKE_GPUS = """
import json, os, time
from orchestrator.launch.ray.connection import private_cluster, survey_nodes
from orchestrator.launch.layout import CpuShare, GroupLayout, Layout
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role
from wire_protocol.request import Address
from wire_protocol.config.settings import EngineOptions

class Reporter:
    def __init__(self, settings, secret, environment):
        self.settings = settings

    def failure(self):
        return self.settings.group, os.environ["CUDA_VISIBLE_DEVICES"].split(",")

with private_cluster(4, ["GPU-a", "GPU-b", "GPU-c"]):
    import ray
    from orchestrator.launch.ray import actors, placement

    actors._RemoteRank = ray.remote(Reporter)
    site = placement.Site(reserve_threads=False, placement_seconds=0)
    given = site, EngineOptions(model="m"), Address("127.0.0.1", 0), b""

    def place(share, **tp_sizes):
        groups = [GroupLayout(id, Role.DECODE, (CpuShare(2),), tp) for id, tp in tp_sizes.items()]
        return actors.RankActors(Layout(tuple(groups), None, 64, gpus_per_shard=share), *given)

    placed = [place(1, wide=2)]
    seen = dict(ray.get(list(placed[0]._failures)))
    while survey_nodes()[0].busy_gpus != 2:  # nodes report their use a moment later
        time.sleep(0.05)
    placed.append(place(0.5, left=1, right=1))
    seen |= dict(ray.get(list(placed[1]._failures)))
    try:
        place(1, late=2).check_start()
    except StartupError as error:
        print(json.dumps([seen, str(error)]))
"""


def test_ray_gives_each_group_its_gpus():
    result = subprocess.run(
        [sys.executable, "-c", PLACE_ON_FAKE_GPUS], capture_output=True, text=True, check=True
    )
    seen, refusal = json.loads(result.stdout.splitlines()[-1])
    assert seen["left"] == seen["right"]
    assert sorted(seen["wide"] + seen["left"]) == ["GPU-a", "GPU-b", "GPU-c"]
    assert "not found 2 GPU and 1 CPU for late. The cluster has 3 GPU and 4 CPU" in refusal


def test_a_group_that_shares_experts_restarts_as_one(mixtral):
    options = ["--device", "cpu", "--decode-dp-size", 2, "--disaggregate", "always"]
    body = {"input_ids": [5, 6, 7], "data_parallel_rank": 1, "sampling_params": {"seed": 1}}
    body["sampling_params"]["max_new_tokens"] = 6
    with serve(mixtral, *options, "--load-format", "dummy") as server:
        assert "KV moves by shm between 2 of 2 pairs" in server.output

        def decoders():
            ready = [w for w in server.workers() if (w["role"], w["state"]) == ("decode", "ready")]
            return {worker["dp_rank"]: worker["pid"] for worker in ready}

        before, answer = decoders(), server.post("/generate", body)
        os.kill(before[1], 9)
        wait_until(lambda: len(set(decoders().values()) - set(before.values())) == 2)
        assert not psutil.pid_exists(before[0])
        assert server.post("/generate", body)["output_ids"] == answer["output_ids"]
