"""Real vLLM workers on the CPU, under `serve` and `ray job submit`. Run `make test-vllm`."""

import contextlib
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine_core.loading.model_files import fetch_model
from orchestrator.launch.ray.janitor import is_alive
from tests.deploy.ray_cluster import documented, ray_cluster, ready_router
from tests.support.server import START_SECONDS, Server, launch, serve, wait_until
from tests.support.streams import Stream
from tests.support.tiny_models import REAL_MODEL, make_tiny_model

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="`make test-vllm` installs vLLM and runs these"),
    pytest.mark.timeout(1800),
]

ENGINE = ["--engine", "vllm", "--engine-python", PYTHON, "--device", "cpu"]
ENGINE += ["--engine-args", "--dtype float32 --enforce-eager", "--max-model-len", "2048"]
POOLS = """--prefill 1 --decode 1 --max-decode 2 --scale-down-delay 5 --disaggregate always
    --max-num-seqs 2 --gap-target 10""".split()  # noqa: SIM905
PROMPT = "The numbers go on: " + ", ".join(map(str, range(1, 60)))


@pytest.fixture
def ernie(tmp_path):
    """A family that Twinpool's own engine refuses."""
    folder = make_tiny_model("llama", tmp_path, hidden_size=256, head_dim=64)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Ernie4_5ForCausalLM"], "model_type": "ernie4_5"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def request(tokens):
    params = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return {"text": PROMPT, "sampling_params": params}


def ready(router):
    return {each["id"]: each for each in router.workers() if each["state"] == "ready"}


def family_of(worker):
    server = psutil.Process(worker["pid"])
    return [server, *server.children(recursive=True)]


def assert_all_end(processes):
    wait_until(lambda: not any(map(is_alive, processes)), explain=lambda: processes)


def pulled_tokens(worker):
    """The prompt tokens whose KV the engine itself says that it received."""
    engine = Server(None, None)
    engine.url = worker["url"]
    assert {engine.request(path)[0] for path in ("/metrics", "/invocations")} == {401}
    key = psutil.Process(worker["pid"]).environ()["VLLM_API_KEY"]
    metrics = engine.get("/metrics", {"Authorization": f"Bearer {key}"})
    samples = [s for family in text_string_to_metric_families(metrics) for s in family.samples]
    assert not sum(s.value for s in samples if s.name == "vllm:nixl_num_failed_transfers_total")
    return sum(
        sample.value
        for sample in samples
        if sample.name == "vllm:prompt_tokens_by_source_total"
        and sample.labels["source"] == "external_kv_transfer"
    )


def show_that_kv_moves(router):
    decode = ready(router)["decode-0"]
    before = pulled_tokens(decode)
    prompt_tokens = router.post("/generate", request(4))["meta_info"]["prompt_tokens"]
    pulled = wait_until(lambda: pulled_tokens(decode) - before)
    assert pulled >= prompt_tokens - 1
    print(f"decode-0 received the KV of {pulled:g} of {prompt_tokens} prompt tokens")


def show_that_a_stream_outlives_its_worker(router, tokens):
    expected = router.post("/generate", request(tokens))["output_ids"]
    victim = ready(router)["decode-0"]
    family = family_of(victim)
    stream = Stream(router.url, request(tokens))
    stream.wait_for(8)
    os.kill(victim["pid"], signal.SIGKILL)
    killed_at = stream.progress
    assert stream.join().ids[0] == expected and stream.routes[0]["attempts"] > 1
    assert_all_end(family)
    wait_until(lambda: ready(router).get("decode-0", victim)["pid"] != victim["pid"], START_SECONDS)
    print(f"decode-0 was killed at token {killed_at} of {tokens}, and is back")


@contextlib.contextmanager
def busy(router, tokens, clients=4):
    done = threading.Event()

    def client():
        while not done.is_set():
            assert Stream(router.url, request(tokens)).join().progress == tokens

    with ThreadPoolExecutor(clients) as threads:
        results = [threads.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
    for result in results:
        result.result()


def show_that_a_pool_grows_and_shrinks(router, tokens):
    with busy(router, tokens):
        wait_until(lambda: len(ready(router)) == 3, START_SECONDS, router.workers)
        families = {name: family_of(worker) for name, worker in ready(router).items()}
    wait_until(lambda: len(router.workers()) == 2, 120, router.workers)
    (gone,) = families.keys() - ready(router).keys()
    assert_all_end(families[gone])
    print(f"the decode pool grew to two groups, and gave {gone} back")


def show_everything(router, tokens):
    show_that_kv_moves(router)
    show_that_a_stream_outlives_its_worker(router, tokens)
    show_that_a_pool_grows_and_shrinks(router, tokens)
    return [process for worker in ready(router).values() for process in family_of(worker)]


def test_dp_ranks_come_back_after_an_engine_core_is_killed(ernie):
    with serve(ernie, *ENGINE, "--prefill", 0, "--dp-size", 2) as router:
        first = ready(router)["decode-0"]
        assert len(router.workers()) == 2 and pulled_tokens(first) == 0
        family = family_of(first)
        os.kill(int(router.wait_for_output(r"EngineCore_DP1 pid=(\d+)")[1]), signal.SIGKILL)
        assert_all_end(family)
        wait_until(
            lambda: ready(router).get("decode-0", first)["pid"] != first["pid"], START_SECONDS
        )
        answers = [router.post("/generate", request(8) | {"data_parallel_rank": n}) for n in (0, 1)]
        assert answers[0]["output_ids"] == answers[1]["output_ids"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--no-such-flag", "unrecognized arguments: --no-such-flag"), ("--max-model-len 1M", "2048")],
)
def test_a_bad_flag_gives_one_line(ernie, flags, said):
    with launch(ernie, *ENGINE, "--prefill", 0, "--decode-engine-args", flags) as router:
        assert router.process.wait(START_SECONDS) == 1
        assert said in router.wait_for_output("twinpool: vLLM in decode-0 could not start.*")[0]


def test_a_group_that_spans_two_nodes(ernie):
    with ray_cluster() as cluster:
        nodes = [cluster.add_node(name, "decode") for name in "ab"]
        cluster.submit_engine(ernie, *ENGINE, "--prefill", "0", "--tp-size", "2")
        router = ready_router(cluster)
        assert len(router.post("/generate", request(8))["output_ids"]) == 8
        for node in nodes:
            lines = [each.cmdline() for each in family_of({"pid": node.pid}) if is_alive(each)]
            assert sum("--node-rank" in line for line in lines) == 1, lines


def test_serve():
    fetch_model(REAL_MODEL)
    with serve(REAL_MODEL, *ENGINE, *POOLS, env={"HF_HUB_OFFLINE": "1"}) as router:
        engines = show_everything(router, tokens=48)
        router.process.kill()
        assert_all_end(engines)
        router.process.wait()


def test_a_job(ernie):
    with ray_cluster() as cluster:
        for name in "ab":
            cluster.add_node(name, "decode")
        cluster.submit_engine(ernie, *ENGINE, *POOLS)
        engines = show_everything(ready_router(cluster), tokens=400)
        assert "was stopped" in cluster.run(documented("stop"))
        assert_all_end(engines)


def test_seeded_prompts_that_overfill_a_step_restart_no_worker(ernie):
    options = [*ENGINE[:-1], "8192", "--prefill", "0", "--decode", "1"]
    with serve(ernie, *options, "--hf-overrides", '{"max_position_embeddings": 8192}') as router:
        before = ready(router)["decode-0"]["pid"]
        params = {"max_new_tokens": 4, "ignore_eos": True, "temperature": 1, "seed": 1}
        body = {"input_ids": [[token] * 5000 for token in (7, 8)], "sampling_params": params}
        assert [len(each["output_ids"]) for each in router.post("/generate", body)] == [4, 4]
        assert ready(router)["decode-0"]["pid"] == before
