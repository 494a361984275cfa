"""`serve --engine` on real Ray, with a stand-in for vLLM. `make test-vllm` runs the real one."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from orchestrator.launch.ray.janitor import is_alive
from tests.deploy.ray_cluster import documented, ray_cluster, ready_router
from tests.support.server import launch, serve, wait_until
from tests.support.stand_in_vllm import stand_in_python
from tests.support.streams import Stream
from tests.support.tiny_models import make_tiny_model

BODY = {"text": "Hello", "sampling_params": {"max_new_tokens": 300, "temperature": 0}}
BODY["sampling_params"]["ignore_eos"] = True


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_tiny_model("llama", tmp_path_factory.mktemp("model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["NewForCausalLM"]}))
    return folder


@pytest.fixture
def engine(tmp_path):
    python = str(stand_in_python(tmp_path))
    return ["--engine", "vllm", "--engine-python", python, "--served-model-name", "mock"]


def servers(router):
    ready = [each for each in router.workers() if each["state"] == "ready"]
    return {each["id"]: psutil.Process(each["pid"]) for each in ready}


def family_of(*parents):
    return [*parents, *(child for each in parents for child in each.children(recursive=True))]


def assert_all_end(processes):
    wait_until(lambda: not any(map(is_alive, processes)), explain=lambda: processes)


def restarted(router, name, old):
    wait_until(lambda: servers(router).get(name, old) != old, explain=router.workers)


def test_engines_restart_and_nothing_outlives_an_actor_or_the_router(model, engine):
    options = "--device", "cpu", "--prefill-dp-size", 2, "--disaggregate", "always"
    with serve(model, *engine, *options) as router:
        router.wait_for_output(r"decode-0 pid=\d+\)\S* The engine is loading")
        assert len(router.workers()) == 3
        expected = router.post("/generate", BODY)["output_ids"]
        first = servers(router)
        family = family_of(*first.values())
        folders = [Path(each.environ()["TMPDIR"]) for each in first.values()]

        stream = Stream(router.url, BODY)
        stream.wait_for(2)
        first["decode-0"].parent().kill()  # This is its actor.
        first["prefill-0"].children()[0].kill()  # This is its engine core.
        assert stream.join().ids[0] == expected
        assert_all_end(family)
        for name, old in first.items():
            restarted(router, name, old)
        router.wait_for_output("vLLM in decode-0 lost its Ray actor")

        family = family_of(*servers(router).values())
        folders += [Path(each.environ()["TMPDIR"]) for each in family]
        router.process.kill()
        router.process.wait()
        assert_all_end(family)
        wait_until(lambda: not any(folder.exists() for folder in folders))


def test_a_group_spans_two_nodes_of_a_job_and_restarts_as_one(model, engine):
    with ray_cluster() as cluster:
        nodes = [psutil.Process(cluster.add_node(name, "decode").pid) for name in "ab"]
        cluster.submit_engine(model, *engine, "--prefill", "0", "--tp-size", "2")
        router = ready_router(cluster)

        def parts():
            found = [p for p in family_of(*nodes) if is_alive(p) and "--node-rank" in p.cmdline()]
            assert [len(set(found) & set(family_of(node))) for node in nodes] == [1, 1]
            return found

        leader, first = servers(router)["decode-0"], parts()
        (headless,) = set(first) - {leader}
        family = family_of(*first)
        headless.kill()
        assert_all_end(family)
        restarted(router, "decode-0", leader)
        assert len(router.post("/generate", BODY)["output_ids"]) == 300

        family = family_of(*parts())
        assert "was stopped" in cluster.run(documented("stop"))
        assert_all_end(family)


def test_a_bad_flag_ends_the_start_with_the_engines_own_line(model, engine):
    with launch(model, *engine, "--decode-engine-args", "--dtype 'half past'") as router:
        assert router.process.wait(120) == 1
        (line,) = [each for each in router.output.splitlines() if each.startswith("twinpool:")]
    assert line.startswith("twinpool: vLLM in decode-0 could not start. argument --dtype: invalid")


def test_a_model_that_our_engine_refuses_points_to_the_others(model):
    command = [sys.executable, "-m", "orchestrator", "serve", model, "--port", "0"]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "NewForCausalLM is not supported" in said and "--engine" in said
