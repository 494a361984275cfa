"""The variables that any engine is started with."""

import os
import tempfile
from pathlib import Path

import psutil

from orchestrator.launch.engines.contract import Command, EngineStart, Node
from wire_protocol.config.settings import ENV_PREFIX
from wire_protocol.loopback import is_loopback

WITHHELD = (ENV_PREFIX, "RAY_")  # These hold the clients' keys and Ray's token.


def engine_environment(
    start: EngineStart, node: Node, command: Command, python: Path
) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(WITHHELD)}
    # Compiled kernels would otherwise be removed with the engine's TMPDIR.
    kernels = Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
    defaults = {"TORCHINDUCTOR_CACHE_DIR": str(kernels), **_interfaces(node.host)}
    forced = {
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(node.folder),
        "OMP_NUM_THREADS": str(min(shard.threads for shard in start.shards)),
        # The engines run tools of their own environment, such as ninja.
        "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()]),
    }
    if start.device == "cpu":
        forced["CUDA_VISIBLE_DEVICES"] = ""
    return defaults | command.defaults | inherited | forced | command.environment


def _interfaces(host: str) -> dict[str, str]:
    """Keeps Gloo on the node's address. On a private cluster, NCCL and UCX stay on loopback too."""
    variables = ["GLOO_SOCKET_IFNAME"]
    if is_loopback(host):
        variables += ["NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return dict.fromkeys(variables, name)
    return {}
