import json
from itertools import pairwise
from pathlib import Path

import pytest

from orchestrator.launch.engines.contract import EngineStart, Node
from orchestrator.launch.engines.registry import LAUNCHERS
from orchestrator.launch.layout import CpuShare
from wire_protocol.config.settings import EngineOptions, ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

LAUNCHER = LAUNCHERS["sglang"]
KEY = "0123abcd"


@pytest.fixture
def launch(tmp_path):
    def launch(options=None, host="10.0.0.1", first_port=20000, **given):
        usual = {"role": Role.PREFILL, "hands_off": True, "device": "cuda", "shards": ()}
        start = EngineStart(
            options=EngineOptions(model="org/model", **options or {}),
            group="group",
            served_names=("first", "second"),
            key=KEY,
            **usual | given,
        )
        node, leader = (
            Node(where, range(port, port + LAUNCHER.port_count(start)), tmp_path)
            for where, port in ((host, first_port), ("10.0.0.1", 20000))
        )
        command = LAUNCHER.command(start, node, leader)
        words = [*command.arguments, "--"]
        # As in SGLang's parser, the last of a flag's values wins.
        flags = {
            name: value.startswith("--") or value
            for name, value in pairwise(words)
            if name.startswith("--")
        }
        return flags, command, node

    return launch


def test_a_group_over_two_hosts_meets_at_its_leader(launch):
    shape = {"tp_size": 2, "dp_size": 4, "node_count": 2}
    options = {"max_num_seqs": 10, "max_num_batched_tokens": 1000}
    first, _, node = launch(options, **shape)
    second, command, _ = launch(options, "10.0.0.2", 30000, node_rank=1, **shape)

    assert (first["--tp-size"], first["--attn-dp-size"], first["--nnodes"]) == ("8", "4", "2")
    assert (first["--max-running-requests"], first["--chunked-prefill-size"]) == ("40", "4000")
    own = {"--host", "--port", "--nccl-port", "--kv-events-config", "--node-rank"}
    assert {name for name in first if first[name] != second[name]} == own
    assert first["--dist-init-addr"].startswith("10.0.0.1:")
    assert command.environment["SGLANG_HOST_IP"] == "10.0.0.2"

    def port_of(address):
        return int(address.rpartition(":")[2])

    ports = [int(first[f"--{name}port"]) for name in ("", "nccl-", "disaggregation-bootstrap-")]
    ports += [port_of(first["--dist-init-addr"]) + derived for derived in range(14)]
    ports += [port_of(json.loads(first["--kv-events-config"])["endpoint"]) + r for r in range(4)]
    assert sorted(ports) == list(node.ports)


def test_the_key_and_the_inner_sockets_are_kept_from_others(launch):
    flags, command, _ = launch(host="127.0.0.1", dp_size=2)
    assert json.loads(flags["--kv-events-config"])["endpoint"].startswith("ipc://")
    assert KEY not in " ".join(command.arguments)
    assert json.loads(Path(flags["--config"]).read_text()) == {"api-key": KEY}
    assert flags["--dist-init-addr"].startswith("127.0.0.1:")


def test_only_a_worker_that_hands_off_has_a_mode(launch):
    assert launch(role=Role.DECODE)[0]["--disaggregation-mode"] == "decode"
    assert not [name for name in launch(hands_off=False)[0] if "disaggregation" in name]


def test_the_users_flags_replace_our_defaults(launch):
    assert launch()[0]["--disaggregation-transfer-backend"] == "nixl"
    flags, *_ = launch(arguments=("--disaggregation-transfer-backend", "mooncake"))
    assert flags["--disaggregation-transfer-backend"] == "mooncake"


def test_a_worker_on_cpus_keeps_to_its_cores_and_a_bounded_pool(launch):
    shards = CpuShare(2, (0, 1)), CpuShare(2, (4, 5))
    flags, command, _ = launch(device="cpu", tp_size=2, shards=shards)
    assert command.defaults["SGLANG_CPU_OMP_THREADS_BIND"] == "0,1|4,5"
    assert "--max-total-tokens" in flags and "--max-total-tokens" not in launch()[0]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"transport": "shm"}, "--transport shm"),
        ({"quantization": "int8"}, "--quantization int8"),
        ({"prefill": 0, "max_prefill": 2}, "--max-prefill"),
        ({"engine_args": "--tp 2"}, "--tp here"),
        ({"decode_engine_args": "--disaggregation-mode=prefill"}, "--disaggregation-mode here"),
    ],
)
def test_what_sglang_would_not_honour_is_refused_by_name(given, cause):
    with pytest.raises(StartupError, match=cause):
        LAUNCHER.check(ServeSettings(model="org/model", engine="sglang", **given))
