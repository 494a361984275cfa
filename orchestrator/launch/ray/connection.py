"""Connects to Ray: to the cluster that this job was submitted to, or to a private one.

Ray reads its environment as it is imported, so nothing may import it before these functions do.
"""

import contextlib
import logging
import os
import secrets
import site
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from orchestrator.launch.layout import RayNode
from orchestrator.launch.ray.janitor import end_processes, private_folder, start_janitor
from wire_protocol.errors import StartupError

OBJECT_STORE_BYTES = 80 << 20  # This is near Ray's minimum, since no object is ever stored.

DRIVER_ENVIRONMENT = {
    # Under `uv run`, Ray would otherwise rebuild the environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray's handler would print a stack dump on SIGTERM, which is our ordinary way to stop.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # Ray would show only one worker's line of those that differ in their numbers alone.
    "RAY_DEDUP_LOGS": "0",
}
PRIVATE_ENVIRONMENT = {
    # Despite its name, this keeps a cluster on loopback and stops the search for an outward IP.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    # Ray would kill a rank whenever other programs fill the machine's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # Ray then looks for new log files twice a second, not ten times, which shows in idle CPU.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
}


def submitted_as_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextlib.contextmanager
def joined_cluster() -> Iterator[tuple[str, list[RayNode]]]:
    """Yields this node's address, and what each node of the cluster offers."""
    os.environ.update(DRIVER_ENVIRONMENT)
    import ray

    try:
        ray.init(address="auto", logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(f"Cannot join the Ray cluster: {error}") from error
    try:
        yield ray.util.get_node_ip_address(), survey_nodes()
    finally:
        ray.shutdown()


def survey_nodes() -> list[RayNode]:
    import ray

    free = ray._private.state.available_resources_per_node()  # No public call has it.
    return [_node(node, free.get(node["NodeID"], {})) for node in ray.nodes() if node["Alive"]]


def _node(entry: dict[str, Any], free: dict[str, float]) -> RayNode:
    cpus, memory, gpus = (int(entry["Resources"].get(kind, 0)) for kind in ("CPU", "memory", "GPU"))
    return RayNode(
        cpus,
        memory,
        gpus,
        labels=entry["Labels"],
        busy_cpus=cpus - int(free.get("CPU", 0)),
        busy_gpus=gpus - int(free.get("GPU", 0)),
    )


@contextlib.contextmanager
def private_cluster(cpus: int, gpus: Sequence[str] = ()) -> Iterator[None]:
    """Starts a cluster on loopback that leaves nothing behind.

    The kernel ends Ray's processes when the calling thread ends, so that thread must last.
    """
    with private_folder() as folder, start_janitor(folder) as janitor:
        for variable in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_AUTH_TOKEN_PATH"):
            os.environ.pop(variable, None)
        os.environ.update(DRIVER_ENVIRONMENT | PRIVATE_ENVIRONMENT)
        os.environ.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex(32))
        if gpus:  # Ray hands out these names, and a UUID means the same in every process.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        import ray

        try:
            _start_head(Path(folder), cpus, len(gpus))
            yield
        finally:
            # The janitor may not have seen the youngest of these yet.
            family = psutil.Process().children(recursive=True)
            ray.shutdown()
            end_processes([process for process in family if process.pid != janitor.pid])


def _start_head(folder: Path, cpus: int, gpus: int) -> None:
    import ray

    # Only this file, in its home folder, stops Ray from asking the cloud metadata addresses.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        # Workers import from the current folder first, so make it the one that holds this code.
        with contextlib.chdir(Path(__file__).parents[3]):
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=str(folder),
            )
    except Exception as error:
        raise StartupError(f"Cannot start Ray: {error}") from error
    finally:
        os.environ["HOME"] = home
