"""The layouts that real models get on real cards, when the options leave them open."""

import json

import pytest

from engine_core.config.model import ModelConfig
from orchestrator.launch.bounds import Bounds, at_maximum
from orchestrator.launch.hardware import ACCELERATOR_LABEL, Card, Machine
from orchestrator.launch.layout import GIB, RayNode
from orchestrator.launch.plan import plan_cluster, plan_machine
from orchestrator.launch.rank_settings import rank_settings
from orchestrator.launch.ray.labels import select_nodes
from orchestrator.server.progress import Progress
from orchestrator.standalone.share import plan_worker
from wire_protocol.config.settings import ServeSettings, WorkerSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role
from wire_protocol.request import Address

H100, L4 = 81_559 << 20, 23_034 << 20
KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
LLAMA = {"vocab_size": 128_256, "max_position_embeddings": 131_072}
QWEN = {"vocab_size": 151_936, "max_position_embeddings": 40_960, "head_dim": 128}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "8B": ("Llama", (4096, 14_336, 32, 32, 8), LLAMA),
    "70B": ("Llama", (8192, 28_672, 80, 64, 8), LLAMA),
    "7B, no GQA": ("Llama", (4096, 11_008, 32, 32, 32), LLAMA | {"vocab_size": 32_000}),
    "32B": ("Qwen3", (5120, 25_600, 64, 64, 8), QWEN),
    "30B-A3B": ("Qwen3Moe", (2048, 6144, 48, 32, 4), QWEN | EXPERTS),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(model, quantization=None):
        family, sizes, rest = MODELS[model]
        keys = dict(zip(KEYS.split(), sizes, strict=True)) | rest
        folder = tmp_path_factory.mktemp("config")
        content = {"architectures": [f"{family}ForCausalLM"], **keys}
        (folder / "config.json").write_text(json.dumps(content))
        return ModelConfig.load(folder, quantization)

    return load


def machine(gpus, memory=H100):
    cards = tuple(Card(f"GPU-{index}", memory, memory) for index in range(gpus))
    return Machine(tuple((core,) for core in range(64)), 512 * GIB, gpus=cards)


def node(gpus, card="H100", cpus=64, pool=None, **busy):
    labels = {ACCELERATOR_LABEL: card} | ({"pool": pool} if pool else {})
    return RayNode(cpus, 512 * GIB, gpus, labels=labels, **busy)


@pytest.fixture
def on_machine(load):
    def plan(model, gpus, memory=H100, draft=None, **options):
        settings = ServeSettings(model="m", **options)
        config, draft = load(model, settings.quantization), draft and load(draft)
        planned = plan_machine(at_maximum(settings), config, machine(gpus, memory), draft=draft)
        return Bounds(settings, planned).first

    return plan


@pytest.fixture
def on_cluster(load):
    def plan(model, nodes, **options):
        settings = ServeSettings(model="m", **options)
        _, nodes = select_nodes(settings.pool_label, [RayNode(0, GIB), *nodes])
        return Bounds(settings, plan_cluster(settings, load(model), nodes))

    return plan


def summary(layout):
    """The prefill groups, the decode groups, the largest TP size and the idle GPUs."""
    counts = (sum(group.role is role for group in layout.groups) for role in Role)
    return *counts, max(group.tp_size for group in layout.groups), layout.idle_gpus


def gpu_shares(settings, layout):
    router = Address("127.0.0.1", 0)
    return [s.gpu_share for g in layout.groups for s in rank_settings(settings, layout, g, router)]


@pytest.mark.parametrize(
    ("model", "gpus", "options", "expected"),
    [
        ("8B", 1, {}, (0, 1, 1, 0)),
        ("8B", 2, {}, (1, 1, 1, 0)),
        ("8B", 7, {}, (3, 4, 1, 0)),
        ("8B", 8, {}, (4, 4, 1, 0)),
        ("8B", 1, {"memory": L4}, (0, 1, 1, 0)),
        ("8B", 4, {"memory": L4}, (1, 1, 2, 0)),
        ("7B, no GQA", 2, {}, (1, 1, 1, 0)),
        ("32B", 1, {}, (0, 1, 1, 0)),
        ("32B", 2, {}, (0, 1, 2, 0)),
        ("32B", 7, {}, (1, 2, 2, 1)),
        ("30B-A3B", 1, {}, (0, 1, 1, 0)),
        ("30B-A3B", 8, {}, (4, 4, 1, 0)),
        ("70B", 2, {}, (0, 1, 2, 0)),
        ("70B", 4, {}, (0, 1, 4, 0)),
        ("70B", 6, {}, (0, 1, 4, 2)),
        ("70B", 8, {}, (1, 1, 4, 0)),
        # An option is kept, and the rest is chosen around it.
        ("8B", 2, {"tp_size": 2}, (0, 1, 2, 0)),
        ("8B", 8, {"prefill": 0}, (0, 8, 1, 0)),
        ("8B", 8, {"prefill": 1}, (1, 7, 1, 0)),
        ("8B", 2, {"decode": 2}, (0, 2, 1, 0)),
        ("8B", 8, {"prefill": 1, "decode": 2}, (1, 2, 1, 5)),
        ("8B", 8, {"prefill": 0, "max_decode": 6}, (0, 1, 1, 2)),
        ("8B", 8, {"prefill": 0, "max_prefill": 2}, (0, 6, 1, 0)),
        ("8B", 1, {"disaggregate": "always"}, (1, 1, 1, 0)),
        ("8B", 1, {"disaggregate": "never"}, (0, 1, 1, 0)),
        ("32B", 2, {"disaggregate": "always"}, (1, 1, 1, 0)),
        ("32B", 8, {"tp_size": 1}, (4, 4, 1, 0)),
        ("32B", 8, {"prefill_tp_size": 1}, (2, 3, 2, 0)),
        ("30B-A3B", 4, {"dp_size": 4}, (0, 1, 1, 0)),
        ("70B", 4, {"prefill": 1, "decode": 1}, (1, 1, 2, 0)),
        # Whatever else takes memory, or frees it, counts.
        ("70B", 8, {"quantization": "fp8"}, (2, 2, 2, 0)),
        ("70B", 8, {"kv_cache_tokens": 16_384}, (2, 2, 2, 0)),
        ("7B, no GQA", 2, {"max_model_len": 131_072}, (0, 1, 2, 0)),
        ("30B-A3B", 4, {"gpu_memory_utilization": 0.8}, (1, 1, 2, 0)),
        ("30B-A3B", 4, {"draft": "8B"}, (1, 1, 2, 0)),
    ],
)
def test_a_machine_is_filled_with_groups_that_hold_the_model(
    on_machine, model, gpus, options, expected
):
    assert summary(on_machine(model, gpus, **options)) == expected


@pytest.mark.parametrize("model", ["8B", "32B", "30B-A3B", "70B"])
def test_no_gpu_is_given_twice_or_left_where_a_group_would_fit(on_machine, model):
    for gpus in range(2, 17):
        layout = on_machine(model, gpus)
        taken = [gpu for group in layout.groups for gpu in group.gpus]
        assert len(set(taken)) == len(taken) == gpus - layout.idle_gpus
        assert layout.idle_gpus < layout.groups[-1].shards


@pytest.mark.parametrize(
    ("model", "gpus", "options", "message"),
    [
        ("70B", 1, {}, "needs 131.4 GiB for the model, and has 79.6 GiB. Use more GPUs"),
        ("32B", 1, {"prefill": 1}, "has 39.8 GiB.*With --prefill 0, the decode groups do both"),
        ("70B", 2, {"disaggregate": "always"}, "need 4 GPUs.*--disaggregate always forbids"),
        ("32B", 1, {"gpu_memory_utilization": 0.5}, "GiB under --gpu-memory-utilization 0.5"),
        ("8B", 0, {"gpu_memory_utilization": 0.5}, "--gpu-memory-utilization applies only to GPUs"),
    ],
)
def test_a_refusal_names_its_cause(on_machine, model, gpus, options, message):
    with pytest.raises(StartupError, match=message):
        on_machine(model, gpus, **options)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1.0]),
        ({"gpu_memory_utilization": 0.8}, [0.8]),
        ({"gpu_memory_utilization": 0.8, "prefill": 1}, [0.4, 0.4]),
    ],
)
def test_the_groups_on_a_gpu_divide_its_allowed_memory(on_machine, on_cluster, options, shares):
    settings = ServeSettings(model="m", **options)
    assert gpu_shares(settings, on_machine("8B", 1, **options)) == shares
    assert gpu_shares(settings, on_cluster("8B", [node(1)], **options).first) == shares


@pytest.mark.parametrize(
    ("model", "gpus", "options", "taken", "share"),
    [
        ("8B", 1, {}, "0", 0.5),
        ("8B", 1, {"gpu_memory_utilization": 0.45}, "0", 0.45),
        ("32B", 1, {"cores": "all"}, "0", 1.0),
        ("70B", 8, {}, "4567", 1.0),
        ("70B", 4, {"cores": "all"}, "0123", 1.0),
    ],
)
def test_a_worker_takes_the_gpus_that_its_model_needs(load, model, gpus, options, taken, share):
    settings = WorkerSettings(model="m", role="decode", **options)
    layout = plan_worker(settings, load(model), machine(gpus))
    assert "".join(gpu[-1] for gpu in layout.groups[0].gpus) == taken
    assert gpu_shares(settings, layout) == [share]


@pytest.mark.parametrize(
    ("model", "nodes", "options", "expected"),
    [
        ("8B", [node(1)], {}, (0, 1, 1, 0)),
        ("8B", [node(4), node(3)], {}, (3, 4, 1, 0)),
        ("70B", [node(4)], {}, (0, 1, 4, 0)),
        ("70B", [node(6), node(6)], {}, (1, 1, 4, 4)),
        ("70B", [node(2), node(2)], {}, (1, 1, 2, 0)),
        ("32B", [node(4), node(4, "A100")], {}, (1, 1, 4, 0)),
        ("32B", [node(2, "unheard of")], {}, (1, 1, 1, 0)),
        ("8B", [node(2, pool="prefill"), node(4, pool="decode")], {}, (2, 4, 1, 0)),
        ("8B", [node(2, pool="prefill"), node(4, pool="decode")], {"prefill": 0}, (0, 4, 1, 0)),
        ("8B", [node(4), node(4)], {"dp_size": 8}, (0, 1, 1, 0)),
        # Other jobs keep what they hold, and the first pair waits for it.
        ("8B", [node(8, busy_gpus=5)], {}, (1, 2, 1, 0)),
        ("8B", [node(8, cpus=16, busy_cpus=10)], {}, (1, 2, 1, 5)),
        ("70B", [node(8, busy_gpus=8)], {}, (1, 1, 4, 0)),
        # An autoscaler may yet add nodes.
        ("8B", [], {"device": "cuda"}, (1, 1, 1, 0)),
        ("8B", [node(1, pool="decode")], {"pool_label": "pool"}, (1, 1, 1, 0)),
        ("8B", [node(2)], {"prefill": 2, "decode": 3}, (2, 3, 1, 0)),
        ("8B", [node(8)], {"max_decode": 4}, (1, 1, 1, 0)),
    ],
)
def test_a_cluster_is_filled_as_far_as_it_is_free(on_cluster, model, nodes, options, expected):
    assert summary(on_cluster(model, nodes, **options).first) == expected


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_prefill_pool_may_start_empty_and_grow(on_cluster, gpus):
    bounds = on_cluster("8B", [node(gpus)], prefill=0, max_prefill=2, prefill_dp_size=gpus or 2)
    assert [group.id for group in bounds.first.groups] == ["decode-0"]
    assert bounds.first.gpus_per_shard == gpus
    prefill, _ = bounds.pools
    assert (prefill.ids, prefill.least) == (("prefill-0", "prefill-1"), 0)
    assert prefill.dp_size == (gpus or 2)


def test_the_start_says_what_was_chosen_and_what_is_idle(on_machine, capsys):
    Progress().show_layout(on_machine("70B", 6))
    assert capsys.readouterr().out.splitlines()[:2] == [
        "Decode pool: 1 group, 1 rank, 4 GPUs, TP 4",
        "2 GPUs will be idle, with this number and size of groups",
    ]
