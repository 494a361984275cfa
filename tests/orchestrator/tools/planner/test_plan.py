import json
import subprocess
import sys

import msgspec
import pytest

from benchmarks.planning import LLAMA_8B
from orchestrator.router.policy.targets import Targets
from orchestrator.router.profile import Profile
from orchestrator.tools.planner.plan import Question, load_config, make_plan
from orchestrator.tools.planner.report import print_plan
from orchestrator.tools.planner.roofline import estimate
from orchestrator.tools.workloads import Item
from tests.support.live import MODEL_NAME, live_endpoint
from tests.support.simulated import CPU, poisson
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import StartupError

ITEMS = poisson(12, 1.0, prompts=(150, 250), outputs=(8, 12))


@pytest.fixture
def files(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "profile.json").write_bytes(msgspec.json.encode(CPU))
    rows = [f"{1000 * item.arrival},{item.input_tokens},{item.output_tokens}" for item in ITEMS]
    (tmp_path / "trace.csv").write_text("\n".join(["timestamp,input_length,output_length", *rows]))
    return tmp_path


def ask(files, items=ITEMS, **changes):
    fields = dict.fromkeys(["gpu", "tp_size", "requests"]) | {"workers": 2, "jobs": 1}
    fields |= {"model": str(files / "model.json"), "profile": files / "profile.json"}
    return make_plan(Question(**fields | {"targets": Targets()} | changes), items)


def test_the_command_rates_each_arrangement_and_needs_no_torch(files):
    words = f"plan {files}/model.json --trace {files}/trace.csv --profile {files}/profile.json"
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *words.split()]
    result = subprocess.run([*command, "--workers", "3", "--json"], capture_output=True, text=True)
    plan = json.loads(result.stdout)
    goodput = plan["goodput"]
    assert list(goodput) == ["auto", "colocated", "1P2D", "2P1D"] and plan["simulated"]
    assert goodput["auto"] > goodput["2P1D"] > 1.5 * goodput["1P2D"] > 0
    assert plan["serve"].startswith(f"twinpool serve {files} --prefill 1 --decode 2")
    assert " torch\n" not in result.stderr


def test_the_report_is_labelled_and_hides_no_request(files, capsys):
    print_plan(ask(files, [*ITEMS, Item(99, 70_000, 1)], targets=Targets(gap=0.08)))
    output = capsys.readouterr().out
    assert output.startswith("Simulated") and "1 requests can never fit" in output
    assert "90% |" in output and output.endswith("--gap-target 0.08\n")


def test_targets_that_nothing_meets_get_no_recommendation(files, capsys):
    plan = ask(files, targets=Targets(ttft=0.01))
    print_plan(plan)
    assert set(plan.goodput.values()) == {0} and plan.too_slow_alone == 12 and not plan.serve
    assert "No arrangement" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"workers": 1}, "--workers"),
        ({"gpu": "h100"}, "Leave out --gpu"),
        ({"gpu": "abacus", "profile": None}, "Choose from a100"),
        ({"tp_size": 3, "profile": None}, "must divide"),
        ({"items": [Item(0, 5, 5)] * 3}, "different times"),
        ({"items": [Item(0, 99_999, 5)]}, "No request fits"),
    ],
)
def test_a_bad_question_names_its_cause(files, changes, complaint):
    with pytest.raises(StartupError, match=complaint):
        ask(files, **changes)


def test_the_roofline_follows_the_shapes(files):
    profile = estimate(load_config(str(files / "model.json")), "H100")
    assert profile.costs.token == pytest.approx(2 * 6.98e9 / (0.6 * 989e12), rel=0.01)
    assert profile.kv_cache_tokens == pytest.approx((72e9 - 16.06e9) / 131_072, rel=0.01)
    (files / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 200}))
    with pytest.raises(StartupError, match="does not fit"):
        estimate(load_config(str(files)), "h100")
    assert estimate(load_config(str(files)), "h100", tp_size=2).kv_cache_tokens > 50_000


def test_a_token_computes_only_the_experts_that_it_chose(files):
    def costs(experts):
        mixtral = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
        mixtral |= {"num_local_experts": experts, "num_experts_per_tok": 2}
        (files / "config.json").write_text(json.dumps(LLAMA_8B | mixtral))
        return estimate(load_config(str(files)), "h200").costs

    assert costs(8).token == pytest.approx(2 * 12.6e9 / (0.6 * 989e12), rel=0.01)
    assert costs(8).step > 3 * costs(2).step


def test_a_running_server_gives_a_profile(tmp_path):
    with live_endpoint(make_tiny_model("llama", tmp_path / "model")) as endpoint:
        (tmp_path / "profile.json").write_bytes(endpoint.call("/profile").body)
        pages = endpoint.call("/workers").json["workers"][0]["pages"]["total"]
    profile = Profile.load(tmp_path / "profile.json")
    assert (profile.model, profile.kv_cache_tokens) == (MODEL_NAME, 16 * pages)
    assert profile.costs.lone_prompt(0, 100) > 0 and profile.ranks_per_host == 2
