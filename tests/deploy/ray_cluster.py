"""A Ray head and further nodes, all at 127.0.0.1: at any other address, Ray binds every one."""

import contextlib
import os
import re
import secrets
import shlex
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from orchestrator.launch.ray.connection import OBJECT_STORE_BYTES, PRIVATE_ENVIRONMENT
from tests.deploy.processes import ROOT, running
from tests.support.ports import free_ports
from tests.support.server import START_SECONDS, Server, wait_until

# `ray start --address` refuses to join a cluster that is kept on loopback.
JOIN = """
import sys, threading
from ray._private.node import Node
from ray._private.parameter import RayParams

head, folder, pool, store = sys.argv[1:]
Node(
    RayParams(
        gcs_address=head, node_ip_address="127.0.0.1", temp_dir=folder, labels={"pool": pool},
        num_cpus=1, num_gpus=0, object_store_memory=int(store), dashboard_agent_listen_port=0,
        min_worker_port=0, max_worker_port=0,
    ),
    head=False,
)
print("joined", flush=True)
threading.Event().wait()
"""


class RayCluster:
    def __init__(self, folder, undo):
        self._folder, self._undo = folder, undo
        gcs, dashboard, agent, client, metrics, autoscaler = free_ports(6)
        self._gcs = f"127.0.0.1:{gcs}"
        # Only this file, in its home folder, stops Ray from asking the cloud metadata addresses.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = PRIVATE_ENVIRONMENT | {
            "HOME": str(folder),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": str(Path(__file__).with_name("node_path")),
            "NUMBA_CACHE_LOCATOR_CLASSES": "kernel_cache.CheckoutLocator",
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
            "DASHBOARD_METRIC_PORT": str(metrics),
            "AUTOSCALER_METRIC_PORT": str(autoscaler),
        }
        head = f"""ray start --head --block --labels pool=prefill --num-cpus 1 --num-gpus 0
            --port {gcs} --dashboard-port {dashboard} --dashboard-agent-listen-port {agent}
            --ray-client-server-port {client} --min-worker-port 0 --max-worker-port 0
            --object-store-memory {OBJECT_STORE_BYTES} --no-monitor"""
        self.head = self._start("head", head.split(), "Ray runtime started")

    def add_node(self, name, pool):
        folder = self._folder / name  # or it would unpack the job's code over another node's
        command = [sys.executable, "-c", JOIN, self._gcs, folder, pool, OBJECT_STORE_BYTES]
        return self._start(name, command, "joined")

    def run(self, command):
        result = subprocess.run(
            command, cwd=ROOT, env=self._environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def submit_engine(self, model, *options):
        """Submits `serve` as the manual does, but with no config file."""
        submit = documented("submit")
        self.run([*submit[: submit.index("--config")], str(model), "--port", "0", *options])

    def job_log(self):
        logs = self._folder.glob("ray/session_latest/logs/job-driver-*.log")
        return "".join(log.read_text() for log in logs)

    def _start(self, name, command, when_up):
        log = self._folder / f"{name}.log"
        environment = self._environment | {"PYTHONUNBUFFERED": "1"}
        process = self._undo.enter_context(running(command, log, env=environment, cwd=self._folder))
        wait_until(lambda: when_up in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        return process


def documented(verb):
    manual = (ROOT / "docs/deployment.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(rf"^    (ray job {verb} .*)", manual, re.MULTILINE)[1])


def ready_router(cluster):
    router, ended = Server(None, None), r"Ready at (\S+)|\ntwinpool: |\nTraceback"
    router.url = wait_until(lambda: re.search(ended, cluster.job_log()), START_SECONDS)[1]
    assert router.url, "the job has failed"
    return router


@contextlib.contextmanager
def ray_cluster():
    # Not in pytest's folder, whose name is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,
        contextlib.ExitStack() as undo,
    ):
        cluster = RayCluster(Path(folder), undo)
        try:
            yield cluster
        finally:
            # pytest shows these if the test has failed.
            print(Path(folder, "head.log").read_text(), cluster.job_log())
