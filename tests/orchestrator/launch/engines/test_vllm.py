import asyncio
import json
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from orchestrator.launch.bounds import Bounds
from orchestrator.launch.engines.contract import Node
from orchestrator.launch.engines.scripts.serve_vllm import RouterOnly
from orchestrator.launch.engines.starts import GroupStarts
from orchestrator.launch.engines.vllm import VllmLauncher
from orchestrator.launch.hardware import Card, Machine
from orchestrator.launch.layout import GIB, RayNode
from orchestrator.launch.plan import plan_cluster, plan_machine
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError

KEY = "the-engines-key"
CPUS = Machine(tuple((cpu, cpu + 8) for cpu in range(8)), 16 * GIB)


def gpus(count):
    cards = tuple(Card(f"GPU-{n}", 80 * GIB, 80 * GIB) for n in range(count))
    return Machine(CPUS.cores, CPUS.free_memory, gpus=cards)


class Line:
    """One node's command. As in vLLM, the last of a flag wins."""

    def __init__(self, start, node, leader):
        command = VllmLauncher().command(start, node, leader)
        self.words, self.variables = command.arguments, command.defaults | command.environment
        self.flags = {}
        for word in self.words[3:]:
            if word.startswith("--"):
                values = self.flags[word] = []
            else:
                values.append(word)

    def __getitem__(self, name):
        return " ".join(self.flags[f"--{name}"])

    def has(self, text):
        return any(text in word for word in self.words)


def lines(where, **options):
    """Each group's lines, one for each of its nodes."""
    settings = ServeSettings(model="org/unknown", engine="vllm", **options)
    VllmLauncher().check(settings)
    plan = plan_machine if isinstance(where, Machine) else plan_cluster
    layout = Bounds(settings, plan(settings, None, where)).fullest
    starts, found = GroupStarts(settings, layout, None, KEY), {}
    for group in layout.groups:
        nodes = [
            Node(f"10.0.0.{n}", range(100 * n + 100, 100 * n + 199), Path("f"), Path("f/chat"))
            for n in range(group.node_count)
        ]
        found[group.id] = [Line(s, nodes[s.node_rank], nodes[0]) for s in starts(group)]
    return found


def test_each_pool_gets_its_role_size_and_flags():
    found = lines(
        gpus(8),
        prefill=2,
        decode_tp_size=2,
        engine_args="--dtype half --override-generation-config '{\"top_k\": 1}'",
        decode_engine_args="--dtype bfloat16",
    )
    assert list(found) == ["prefill-0", "prefill-1", "decode-0", "decode-1", "decode-2"]
    (prefill,), (decode,) = found["prefill-1"], found["decode-2"]
    names = ("kv-transfer-config.kv_role", "tensor-parallel-size", "dtype")
    assert [prefill[name] for name in names] == ["kv_producer", "1", "half"]
    assert [decode[name] for name in names] == ["kv_consumer", "2", "bfloat16"]
    assert json.loads(decode["override-generation-config"]) == {"top_k": 1}
    assert decode["host"] == decode.variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "10.0.0.0"
    assert decode.variables["VLLM_API_KEY"] == KEY and not decode.has(KEY)
    assert decode.variables["VLLM_NO_USAGE_STATS"] == "1"
    assert not decode.has("memory") and not decode.has("--nnodes")


def test_our_options_are_translated():
    same = {"revision": "abc", "max_model_len": 99, "max_num_seqs": 7, "quantization": "fp8"}
    same |= {"max_num_batched_tokens": 64, "gpu_memory_utilization": 0.8, "load_format": "dummy"}
    others = {"served_model_name": ("a", "b"), "hf_overrides": {"x": 1}, "draft_model": "small"}
    (line,) = lines(gpus(2), **same, **others)["decode-0"]
    assert all(line[name.replace("_", "-")] == str(value) for name, value in same.items())
    assert (line["served-model-name"], line["chat-template"]) == ("a b", "f/chat")
    assert json.loads(line["hf-overrides"]) == {"x": 1}
    assert json.loads(line["speculative-config"])["model"] == "small"


@pytest.mark.parametrize("options", [{"prefill": 0}, {"disaggregate": "never"}])
def test_there_is_no_connector_where_no_kv_moves(options):
    assert not lines(gpus(2), **options)["decode-0"][0].has("kv-transfer")


def test_a_connector_of_the_users_own_replaces_ours_and_a_dotted_key_joins_it():
    found = lines(
        gpus(2),
        prefill_engine_args="--kv_transfer_config {}",
        decode_engine_args="--kv-transfer-config.kv_buffer_device cpu",
    )
    assert not found["prefill-0"][0].has("Nixl") and found["decode-0"][0].has("Nixl")


def test_only_cpus_read_prompts_whole():
    def is_whole(where, **options):
        return lines(where, **options)["decode-0"][0].has("--no-enable-chunked-prefill")

    assert is_whole(CPUS) and not is_whole(gpus(2))
    assert not is_whole(CPUS, engine_args="--enable-chunked-prefill")


def test_groups_that_share_a_gpu_or_the_cpus_divide_them():
    assert lines(gpus(1), prefill=1)["decode-0"][0]["gpu-memory-utilization"] == "0.45"
    found = lines(CPUS, decode_tp_size=3)
    bindings = [line.variables["VLLM_CPU_OMP_THREADS_BIND"] for (line,) in found.values()]
    assert bindings == ["0", "2|4|6"], "each shard leaves its second core to NIXL"
    assert found["decode-0"][0]["kv-cache-memory-bytes"] == str(GIB)


@pytest.mark.parametrize(
    ("tp_size", "dp_size", "node_count"), [(8, 1, 1), (16, 1, 2), (1, 16, 2), (4, 3, 3), (12, 1, 2)]
)
def test_a_group_spans_the_nodes_that_it_needs(tp_size, dp_size, node_count):
    nodes = [RayNode(64, 512 * GIB, 8)] * 4
    group = lines(nodes, prefill=0, decode=1, tp_size=tp_size, dp_size=dp_size)["decode-0"]
    assert len(group) == node_count
    for rank, line in enumerate(group if node_count > 1 else ()):
        assert (line["nnodes"], line["node-rank"]) == (str(node_count), str(rank))
        assert (line["master-addr"], line["master-port"]) == ("10.0.0.0", "101")
        assert line.variables["VLLM_HOST_IP"] == f"10.0.0.{rank}"
        assert line.has("--headless") == (rank > 0)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_cache_tokens": 4096}, "--kv-cache-tokens does not apply to vLLM"),
        ({"routers": 2}, "--routers"),
        ({"transport": "shm"}, "--transport shm"),
        ({"quantization": "int8"}, "--quantization int8"),
        ({"draft_tokens": 3}, "--draft-tokens"),
        ({"engine_args": "-tp 2"}, "given -tp here. Use --tp-size"),
        ({"decode_engine_args": "--api_key=k"}, "given --api-key"),
        ({"prefill_engine_args": "--dtype 'half"}, "--prefill-engine-args. No closing"),
        ({"prefill": 0, "prefill_engine_args": "-x"}, "--prefill-engine-args has no pool"),
    ],
)
def test_what_vllm_would_not_honour_is_refused_by_name(options, named):
    with pytest.raises(StartupError, match=named):
        lines(CPUS, **options)


def test_an_engines_options_need_that_engine():
    with pytest.raises(StartupError, match="--engine-args needs --engine"):
        ServeSettings(model="m", engine_args="--enforce-eager")


@pytest.mark.parametrize("key", [KEY, "wrong", None])
def test_every_route_needs_the_key_and_health_reaches_the_engine_core(monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    headers = [(b"authorization", f"Bearer {key}".encode())] if key else []
    for target in ("/invocations", VllmLauncher.health_path):
        app, send = AsyncMock(), AsyncMock()
        path, _, query = target.partition("?")
        scope = {"type": "http", "app": app, "headers": headers, "path": path}
        asyncio.run(RouterOnly(app)(scope | {"query_string": query.encode()}, None, send))
        assert app.await_count == (key == KEY)
        assert app.state.engine_client.is_sleeping.await_count == (key == KEY and bool(query))
        assert key == KEY or send.await_args_list[0].args[0]["status"] == 401
