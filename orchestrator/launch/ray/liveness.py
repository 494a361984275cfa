"""Notices when Ray itself has gone, after which no rank would ever be restarted."""

import asyncio
import os
from typing import Any

from wire_protocol.errors import StartupError

PROBE_SECONDS = 1.0
# Ray ends each process that has been without its GCS for this many seconds, with no drain.
RECONNECT_VARIABLE, RAY_RECONNECT_SECONDS = "RAY_gcs_rpc_server_reconnect_timeout_s", 60
OUTLAST_SECONDS = 86_400


class RayLost(StartupError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, so no worker could be restarted.")


class RayletLost(RayLost):
    """The ranks on this node have ended with it."""


def take_over_gcs_timeout() -> float:
    """Stops Ray from ending this process and its children. Call it before Ray is imported.

    Returns how long the GCS may be away. That is a third of Ray's limit, which leaves the rest
    for a drain on the nodes that keep that limit.
    """
    limit = os.environ.get(RECONNECT_VARIABLE, "")
    os.environ[RECONNECT_VARIABLE] = str(OUTLAST_SECONDS)
    return (int(limit) if limit.isdecimal() else RAY_RECONNECT_SECONDS) / 3


async def until_ray_is_lost(gcs_seconds: float) -> RayLost:
    """Probes Ray until it has gone. It counts failures, as a stall here would mislead a timer."""
    import ray

    worker: Any = ray._private.worker.global_worker
    gcs = worker.gcs_client  # No public call has a timeout.
    node = ray.NodeID.from_hex(ray.get_runtime_context().get_node_id())
    failures = 0
    while failures * PROBE_SECONDS < gcs_seconds or not failures:
        pause = asyncio.create_task(asyncio.sleep(PROBE_SECONDS))
        try:
            if not all(await asyncio.to_thread(gcs.check_alive, [node], PROBE_SECONDS)):
                return RayletLost("Ray's raylet on this node has died")
            failures = 0
        except ray.exceptions.RayError:
            failures += 1
        await pause
    return RayLost(f"Ray's GCS has not answered for {gcs_seconds:.0f} s")
