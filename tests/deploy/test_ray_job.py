"""Each test is a job's whole life on a real cluster, since each start is slow."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.deploy.processes import note_family
from tests.deploy.ray_cluster import documented, ray_cluster, ready_router
from tests.support.server import START_SECONDS, wait_until
from tests.support.streams import Stream
from tests.support.tiny_models import make_tiny_model

POOL_TOKENS = 1024
OPTIONS = f"""--port 0 --transport tcp --disaggregate always --kv-cache-tokens {POOL_TOKENS}
    --gap-target 10 --max-decode 2 --scale-down-delay 1 --routers 2"""


def request(prompt_tokens, output_tokens):
    params = {"max_new_tokens": output_tokens, "ignore_eos": True}
    return {"input_ids": [5] * prompt_tokens, "sampling_params": params}


@contextlib.contextmanager
def traffic(url, clients, body, refusals=False):
    """Keeps streams open, and asserts that each one that began ended whole with no recovery."""
    done, began = threading.Event(), threading.Event()

    def client():
        while not done.is_set():
            try:
                stream = Stream(url, body)
                stream.wait_for(1)
            except (AssertionError, ConnectionError):
                if refusals and began.is_set() and not 0 < len(stream.ids[0]) < wanted:
                    return
                raise
            began.set()
            assert stream.join().progress == wanted and stream.routes[0]["attempts"] == 1

    wanted = body["sampling_params"]["max_new_tokens"]
    with ThreadPoolExecutor(clients) as threads:
        results = [threads.submit(client) for _ in range(clients)]
        try:
            wait_until(began.is_set)
            yield
        finally:
            done.set()
    for result in results:
        result.result()


def test_a_job_spans_nodes_follows_load_outlives_a_node_and_drains(tmp_path):
    model = make_tiny_model("llama", tmp_path)
    with ray_cluster() as cluster:
        nodes = {"a": cluster.add_node("a", "decode")}
        cluster.run([*documented("submit"), str(model), *OPTIONS.split()])

        def said(pattern):
            return wait_until(lambda: re.search(pattern, cluster.job_log()), START_SECONDS)

        def node_of(rank):
            with contextlib.suppress(psutil.NoSuchProcess):
                parents = {parent.pid for parent in psutil.Process(rank["pid"]).parents()}
                everyone = nodes | {"head": cluster.head}
                return next((name for name, node in everyone.items() if node.pid in parents), None)

        def decoders():
            ranks = [rank for rank in router.workers() if rank["role"] == "decode"]
            return {node_of(rank): rank["state"] for rank in ranks}

        router = ready_router(cluster)
        route = router.post("/generate", request(40, 8))["meta_info"]["route"]
        assert (route["transport"], route["transferred_tokens"]) == ("tcp", 40)
        hosts = {rank["id"]: node_of(rank) for rank in router.workers()}
        assert hosts == {route["prefill_worker"]: "head", route["decode_worker"]: "a"}

        # The test stands in for the autoscaler, which adds a node for a group that is pending.
        with traffic(router.url, 4, request(POOL_TOKENS // 3, POOL_TOKENS // 3)):
            said("Asked Ray for decode-1")
            nodes["b"] = cluster.add_node("b", "decode")
            wait_until(lambda: decoders() == dict.fromkeys(nodes, "ready"), 120, decoders)

        wait_until(lambda: len(decoders()) == 1, explain=decoders)

        with traffic(router.url, 2, request(8, POOL_TOKENS // 4)):
            evicted = nodes.pop(*decoders())
            note_family(evicted)
            evicted.terminate()  # as when its pod is deleted
            said("(?s)Gave.*Gave")
        assert cluster.job_log().count("Asked Ray for") >= 2

        with traffic(router.url, 2, request(8, POOL_TOKENS // 3), refusals=True):
            assert "was stopped" in cluster.run(documented("stop"))
        said("Stopping: running requests have")
        assert not re.search("WARNING|ERROR|Traceback", cluster.job_log())


def test_a_job_with_no_prefill_pool_has_one_only_under_load(tmp_path):
    model = make_tiny_model("llama", tmp_path)
    options = f"""--port 0 --transport tcp --kv-cache-tokens {POOL_TOKENS} --gap-target 10
        --prefill 0 --max-prefill 1 --scale-down-delay 1"""
    with ray_cluster() as cluster:
        cluster.add_node("a", "decode")
        cluster.run([*documented("submit"), str(model), *options.split()])
        router = ready_router(cluster)

        def groups():
            return {rank["id"]: rank["state"] for rank in router.workers()}

        assert groups() == {"decode-0": "ready"}
        with traffic(router.url, 4, request(POOL_TOKENS // 3, POOL_TOKENS // 3)):
            wait_until(lambda: groups().get("prefill-0") == "ready", 120, groups)
        wait_until(lambda: groups() == {"decode-0": "ready"}, explain=groups)
        route = router.post("/generate", request(40, 8))["meta_info"]["route"]
        assert route["prefill_worker"] == route["decode_worker"] == "decode-0"
