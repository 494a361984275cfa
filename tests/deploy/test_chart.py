"""Real installs, checked for what the operator and our own command line would make of them."""

import base64
import itertools
import json
import re
import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml
from typer.main import get_command
from typer.testing import CliRunner

from engine_core.config.cache_spec import CacheSpec
from orchestrator.api.http import listener
from orchestrator.cli import main as cli
from orchestrator.launch.layout import GIB, RayNode
from orchestrator.launch.plan import plan_cluster
from orchestrator.server import serve
from tests.deploy import chart_options
from tests.deploy.kubernetes import CHART, kubernetes
from tests.deploy.processes import running
from tests.support.server import wait_until

DNS_LABEL = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
EXTRAS = {
    "model": "/cache/it's a $(model); #1",
    "options": {
        "grpc-port": 9000,
        "kv-cache-tokens": 2_000_000,
        "image-hosts": ["a.example"],
        "routers": 2,
        "max-num-seqs": "64",
        "context-length": 4096,
        "served-model-name": 7,
        "ttft-target": "0.5",
        "log-requests": "true",
        "transport": None,
        "drain-timeout": "90.5",
        "hf-overrides": {"max_position_embeddings": 2_000_000},
    },
    "prefill": {"groups": 0, "maxGroups": 2},
    "decode": {"extraResources": {"rdma/hca": 1}, "nodeSelector": {"disk": "ssd"}},
    "modelCache": {"existingClaim": "models"},
    "secrets": {"apiKey": "0123", "hubToken": "hf_private", "rayTokenSecret": "ray-token"},
    "image": {"pullSecrets": ["login"]},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "ingress": {"enabled": True, "host": "llm.example", "tlsSecret": "tls", "className": "edge"},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
DENSE = {"heads": 8, "sliding_windows": [None], "experts": None, "max_positions": 8192}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


class Release:
    def __init__(self, cluster, name="llm"):
        self.cluster, self.name, self.namespace = cluster, name, f"test-{next(_numbers)}"

    def helm(self, *arguments):
        result = self.cluster.helm(*arguments, "--namespace", self.namespace)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def install(self, *options):
        self.notes = self.helm("install", self.name, CHART, "--create-namespace", *options)
        self.spec = self["rayjobs"]["spec"]
        self.head = self.spec["rayClusterSpec"]["headGroupSpec"]
        self.workers = self.spec["rayClusterSpec"]["workerGroupSpecs"]
        return self

    def __getitem__(self, kind):
        return self.cluster.one(self.namespace, kind)

    def secrets(self):
        return {key: base64.b64decode(x).decode() for key, x in self["secrets"]["data"].items()}


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group, secrets):
    def value(entry):
        return entry.get("value") or secrets.get(entry["valueFrom"]["secretKeyRef"]["key"])

    return {entry["name"]: value(entry) for entry in container(group)["env"]}


@pytest.fixture(scope="module")
def extras(cluster):
    # The longest name that Helm takes, and one that could not start a RayJob's name.
    return Release(cluster, "4." + "x" * 51).install("--set-json", json.dumps(EXTRAS))


@pytest.fixture(scope="module", params=[*sorted(p.name for p in CHART.glob("values*.yaml")), None])
def release(request, cluster):
    if request.param is None:
        return request.getfixturevalue("extras")
    return Release(cluster).install("--values", CHART / request.param)


def settings_of(release, folder, monkeypatch):
    """Runs the entry point through the real command line, as far as opening a port."""
    mount = next(m["mountPath"] for m in container(release.head)["volumeMounts"] if "readOnly" in m)
    for name, text in release["configmaps"]["data"].items():
        (folder / name).write_text(text)
    shell, script, command, *arguments = shlex.split(release.spec["entrypoint"])
    assert (shell, script, command) == ("sh", f"{mount}/run.sh", "twinpool")
    parsed = []
    monkeypatch.setattr(listener, "listen", lambda *_: None)
    monkeypatch.setattr(serve.RayServer, "__init__", lambda _, given, __: parsed.append(given))
    monkeypatch.setattr(serve.RayServer, "run", lambda _: None)
    arguments = [word.replace(mount, str(folder)) for word in arguments]
    environment = variables(release.head, release.secrets())
    result = CliRunner().invoke(cli.app, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed[0]


def test_the_operator_would_accept_it(release):
    name, spec, cluster = release["rayjobs"]["metadata"]["name"], release.spec, release.cluster
    assert len(name) <= 47 and DNS_LABEL.fullmatch(name)
    assert spec["submissionMode"] == "SidecarMode"
    assert not {"submitterPodTemplate", "submitterConfig", "clusterSelector"} & set(spec)
    assert spec["shutdownAfterJobFinishes"] or not spec["ttlSecondsAfterFinished"]
    assert spec["rayClusterSpec"]["authOptions"]["mode"] == "token"
    assert tuple(map(int, spec["rayClusterSpec"]["rayVersion"].split("."))) >= (2, 52)
    assert len({group["groupName"] for group in release.workers}) == len(release.workers)
    for group in release.workers:
        assert 0 <= group["minReplicas"] <= group["replicas"] <= group["maxReplicas"] > 0
    scales = any(group["minReplicas"] < group["maxReplicas"] for group in release.workers)
    assert spec["rayClusterSpec"].get("enableInTreeAutoscaling", False) == scales
    for group in [release.head, *release.workers]:
        assert group["template"]["spec"]["restartPolicy"] == "Never"
        assert "labels" not in group["rayStartParams"] and "resources" not in group
        cluster.admit_pod(release.namespace, group["template"])
    ports = {port["name"]: port["containerPort"] for port in container(release.head)["ports"]}
    assert (ports["gcs-server"], ports["dashboard"]) == (6379, 8265)


def test_the_pods_hold_what_the_entry_point_asks_for(release, tmp_path, monkeypatch):
    settings = settings_of(release, tmp_path, monkeypatch)
    keys = release.secrets()
    assert settings.host == "0.0.0.0" and settings.api_key == (keys["api-key"],)
    assert settings.resource_timeout == release.spec["preRunningDeadlineSeconds"]
    assert [settings.admin_key, settings.cluster_secret] == [
        keys["admin-key"],
        keys["cluster-secret"],
    ]
    for group in release.workers:
        limits = container(group)["resources"]["limits"]
        roles = [group["labels"][settings.pool_label]] if settings.pool_label else None
        cpus = gpus = 0
        for role in roles or ("prefill", "decode"):
            least, most, dp_size, tp_size, each = (
                getattr(settings, option.format(role))
                for option in ("{}", "max_{}", "{}_dp_size", "{}_tp_size", "{}_cpus")
            )
            bounds = (least, most or least) if roles else (1, 1)
            assert (group["minReplicas"], group["maxReplicas"]) == bounds
            shards = dp_size * tp_size * (1 if roles else least)
            cpus, gpus = cpus + shards * each, gpus + shards * (settings.device == "cuda")
        assert (limits["cpu"], limits.get("nvidia.com/gpu", 0)) == (cpus, gpus)
        assert group["rayStartParams"]["num-gpus"] == str(gpus)


@pytest.mark.parametrize(
    ("values", "shards"),
    [
        ("decode.memoryGiPerShard=9", 1),
        ("prefill.groups=0,decode.dpSize=2,decode.maxGroups=2", 2),
        ("sharedPod.enabled=true,prefill.memoryGiPerShard=1,decode.groups=3", 4),
    ],
)
def test_the_kv_pool_fits_pods_that_have_yet_to_join(
    cluster, values, shards, tmp_path, monkeypatch
):
    release = Release(cluster).install("--set", values)
    settings = settings_of(release, tmp_path, monkeypatch)
    config = SimpleNamespace(**DENSE, weight_bytes=2 * GIB, cache_specs=[CacheSpec(2, 128)] * 128)
    tokens = plan_cluster(settings, config, [RayNode(0, 4 * GIB)]).kv_cache_tokens
    needed = shards * (config.weight_bytes + tokens * (1 << 17))
    limits = [container(group)["resources"]["limits"]["memory"] for group in release.workers]
    least = min(int(limit.removesuffix("Gi")) for limit in limits) * GIB
    assert least / 2 < needed < 0.8 * least


def test_the_schema_has_the_options_of_serve():
    is_current = chart_options.SCHEMA.read_text() == chart_options.current_schema()
    assert is_current, "Run: python -m tests.deploy.chart_options"


def test_only_a_ready_router_gets_traffic_and_only_its_port_is_open(release):
    service, policy = release["services"]["spec"], release["networkpolicies"]["spec"]
    labels = release.head["template"]["metadata"]["labels"]
    assert service["selector"] == labels | {"ray.io/node-type": "head"}
    assert not service.get("publishNotReadyAddresses")
    assert container(release.head)["readinessProbe"]["httpGet"]["path"] == "/ready"
    own, clients, operator = policy["ingress"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}  # on any port
    assert [p["port"] for p in operator["ports"]] == ["dashboard"] and operator["from"]
    served = {port["targetPort"] for port in service["ports"]}
    assert served == {port["port"] for port in clients["ports"]}
    assert served <= {port["name"] for port in container(release.head)["ports"]}
    for group in release.workers:
        assert group["template"]["metadata"]["labels"] == policy["podSelector"]["matchLabels"]


def test_pods_are_unprivileged_and_outlast_a_drain(release, tmp_path, monkeypatch):
    drain = settings_of(release, tmp_path, monkeypatch).drain_timeout
    for group in [release.head, *release.workers]:
        pod, given = group["template"]["spec"], variables(group, {})
        assert pod["securityContext"]["runAsNonRoot"] and given["RAY_worker_niceness"] == "0"
        wait = (
            given.get("RAY_JOB_STOP_WAIT_TIME_S") or given["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]
        )
        assert drain < int(wait) < pod["terminationGracePeriodSeconds"]
        assert "/dev/shm" in [mount["mountPath"] for mount in container(group)["volumeMounts"]]
    visible = json.dumps([release["rayjobs"], release["configmaps"]]) + release.notes
    assert not any(key in visible for key in release.secrets().values() if len(key) > 8)


def test_optional_parts(extras, tmp_path, monkeypatch):
    settings = settings_of(extras, tmp_path, monkeypatch)
    assert (settings.model, settings.api_key) == (EXTRAS["model"], ("0123",))
    assert settings.hf_overrides == EXTRAS["options"]["hf-overrides"]
    assert (settings.kv_cache_tokens, settings.grpc_port, settings.routers) == (2_000_000, 9000, 2)
    assert (settings.prefill, settings.max_prefill, settings.max_num_seqs) == (0, 2, 64)
    decode = extras.workers[1]
    assert container(decode)["resources"]["limits"]["rdma/hca"] == 1
    assert decode["template"]["spec"]["nodeSelector"] == {"disk": "ssd"}
    assert variables(decode, extras.secrets())["HF_TOKEN"] == "hf_private"
    name = extras["services"]["metadata"]["name"]
    (path,) = extras["ingresses"]["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"] == {"name": name, "port": {"name": "http"}}
    monitor = extras["podmonitors"]["spec"]
    assert monitor["selector"]["matchLabels"] == extras["services"]["spec"]["selector"]
    credentials = monitor["podMetricsEndpoints"][0]["authorization"]["credentials"]
    assert credentials == {"name": name, "key": "api-key"}


def test_helm_test_is_a_valid_pod_with_a_valid_command(extras):
    pod = yaml.safe_load(extras.helm("get", "hooks", extras.name))
    extras.cluster.admit_pod(extras.namespace, pod)
    (test,) = pod["spec"]["containers"]
    _, command, *arguments = test["command"] + test["args"]
    parsed = get_command(cli.app).commands[command].make_context(command, arguments).params
    assert parsed["url"] == f"http://{extras['services']['metadata']['name']}:8000"


def test_an_upgrade_replaces_the_job_only_if_it_must_and_keeps_the_keys(cluster):
    release = Release(cluster).install()
    job, keys = release["rayjobs"]["metadata"]["uid"], release.secrets()
    release.helm("upgrade", release.name, CHART, "--set", "service.port=80")
    assert release["rayjobs"]["metadata"]["uid"] == job
    release.helm("upgrade", release.name, CHART, "--set", "options.max-model-len=512")
    assert release["rayjobs"]["metadata"]["uid"] != job
    assert release.secrets() == keys and len(set(keys.values())) == 3


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("decode.grups=2", "grups"),
        ("decode.groups=3,decode.maxGroups=2", "decode.maxGroups is less than"),
        ("sharedPod.enabled=true,decode.maxGroups=2", "Turn sharedPod off"),
        ("decode.groups=0", "decode/groups"),
        ("prefill.groups=0,options.disaggregate=always", "prefill.groups is 0"),
        ("options.gpu-memory-utilization=0.9", "needs device: cuda"),
        ("options.tensor-parallel-size=2", "options.tensor-parallel-size"),
        ("options.max-modl-len=512", "max-modl-len"),
        ("options.transport=rdma", "options/transport"),
        ("options.max-num-seqs=0", "options/max-num-seqs"),
        ("options.max-model-len=8k", "options/max-model-len"),
        ("options.max-model-len=512,options.context-length=512", "another name"),
        ("options.daisi-revision=current", "need options.grpc-port"),
        ("options.draft-model=small,options.draft-tokens=0", "draft-tokens above 0"),
        ("options.scale-down-delay=60", "needs prefill.maxGroups"),
        ("options.quantization=fp8", "cannot be fp8"),
        ("options.model-path=m", "options.model-path"),
        ("options.draft-revision=v1", "needs options.draft-model"),
        ("engine=tgi", "engine"),
        ("options.engine=vllm", "options.engine"),
        ("options.engine-args=--enforce-eager", "needs engine: vllm"),
        ("engine=sglang,options.routers=2", "need engine: twinpool"),
        ("engine=vllm,options.kv-cache-tokens=4096", "does not apply to engine: vllm"),
        ("options.api-key=k", "options.api-key"),
        ("secrets.clusterSecret=short", "clusterSecret"),
        ("secrets.existingSecret=mine,secrets.apiKey=k", "existingSecret"),
        ("modelCache.hostPath=/a,modelCache.existingClaim=b", "only one of"),
        ("ingress.enabled=true", "ingress.host"),
    ],
)
def test_bad_values_are_named(cluster, values, named):
    result = cluster.helm("template", CHART, "--set", values)
    assert result.returncode and named in result.stderr


def test_the_pre_stop_hook_waits_for_the_router_and_the_job_then_fails(tmp_path):
    router = (
        "import signal, time; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]);"
        "print('up'); print(signal.sigwait([signal.SIGTERM])); time.sleep(0.5); print('drained')"
    )
    log, environment = tmp_path / "log", {"TMPDIR": str(tmp_path), "PATH": "/usr/bin:/bin"}
    stop = ["sh", CHART / "files/stop.sh"]
    assert subprocess.run(stop, env=environment).returncode == 0  # before any router has started
    command = ["sh", CHART / "files/run.sh", sys.executable, "-uc", router]
    with running(command, log, env=environment) as job:
        wait_until(log.read_text)
        subprocess.run(stop, env=environment, check=True)
        assert log.read_text().split() == ["up", str(int(signal.SIGTERM)), "drained"]
        assert job.wait() == 1
