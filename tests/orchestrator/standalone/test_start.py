"""What a worker takes of its machine, where its secret comes from, and how a start fails."""

import socket
import stat

import pytest

from engine_core.config.model import ModelConfig
from orchestrator.backends.twinpool.membership import cluster_secret
from orchestrator.launch.hardware import Machine
from orchestrator.standalone.share import parse_cores, plan_worker
from tests.support.standalone import refusal
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config.settings import ClusterOptions, RouteSettings, WorkerSettings
from wire_protocol.config.sources import load_settings
from wire_protocol.errors import StartupError

MACHINE = Machine(tuple((cpu, cpu + 4) for cpu in range(4)), 16 << 30)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("model"))


def cores(model, role, **options):
    settings = WorkerSettings(model="m", role=role, device="cpu", **options)
    (group,) = plan_worker(settings, ModelConfig.load(model), MACHINE).groups
    return [share.cores for share in group.ranks]


def test_a_pair_of_workers_shares_a_machine_unless_told(model):
    assert (cores(model, "prefill"), cores(model, "decode")) == ([(0, 1)], [(2, 3)])
    assert cores(model, "decode", cores="all", dp_size=2) == [(0, 1), (2, 3)]
    assert parse_cores("0-1, 4,7", set(range(8))) == {0, 1, 4, 7}


def test_a_worker_that_needs_the_whole_machine_is_told_how(model):
    tokens = MACHINE.free_memory * 3 // 4 // ModelConfig.load(model).kv_bytes_per_token
    with pytest.raises(StartupError, match="--cores all"):
        cores(model, "decode", kv_cache_tokens=tokens)
    with pytest.raises(StartupError, match="Not enough memory"):
        cores(model, "decode", kv_cache_tokens=2 * tokens)


@pytest.mark.parametrize("listed", ["3-1", "one", "0,", "0-8"])
def test_bad_cores_are_refused(listed):
    with pytest.raises(StartupError, match="--cores"):
        parse_cores(listed, set(range(8)))


def test_an_option_of_the_other_role_is_refused():
    with pytest.raises(StartupError, match="--peer applies only to decode"):
        WorkerSettings(model="m", role="prefill", peer=("p1",))
    with pytest.raises(StartupError, match="--leg-timeout applies only to prefill"):
        WorkerSettings(model="m", role="decode", leg_timeout=5)


def test_the_secret_is_made_once_and_kept_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    secret = cluster_secret(ClusterOptions())
    (path,) = (tmp_path / "twinpool").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert secret == cluster_secret(ClusterOptions())
    assert secret == cluster_secret(ClusterOptions(cluster_secret=path.read_text()))
    with pytest.raises(StartupError, match="16 characters"):
        cluster_secret(ClusterOptions(cluster_secret="short"))
    path.chmod(0o644)
    with pytest.raises(StartupError, match="chmod 600"):
        cluster_secret(ClusterOptions())


def test_urls_come_from_flags_variables_and_files(tmp_path):
    (tmp_path / "route.yaml").write_text("prefill: [a, b]\ndecode: x")
    environment = {"TWINPOOL_DECODE": "c, d", "TWINPOOL_DP_SIZE": "2"}
    settings = load_settings({"prefill": []}, environment, tmp_path / "route.yaml", RouteSettings)
    assert (settings.prefill, settings.decode) == (("a", "b"), ("c", "d"))


def test_a_bad_start_is_one_line(model, tmp_path):
    assert "Give --role" in refusal("worker", model)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = ("--role", "prefill", "--bootstrap-port", taken.getsockname()[1])
        assert "Choose another with --bootstrap-port" in refusal("worker", model, *busy)
    broken = make_tiny_model("llama", tmp_path)
    (broken / "model.safetensors").write_bytes(b"cut short")
    line = refusal("worker", broken, "--role", "decode")
    assert "Rank 0 could not start" in line and "model.safetensors" in line
