import pytest

from engine_core.config.model import ModelConfig
from orchestrator.launch.bounds import Bounds, at_maximum
from orchestrator.launch.hardware import Machine
from orchestrator.launch.layout import GIB, RayNode
from orchestrator.launch.plan import plan_cluster, plan_machine
from orchestrator.launch.ray.deployment import Deployment
from orchestrator.launch.ray.labels import describe, select_nodes
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return ModelConfig.load(make_tiny_model("llama", tmp_path_factory.mktemp("model")))


def node(cpus, pool=None, gpus=0):
    return RayNode(cpus, 64 * GIB, gpus, labels={"pool": pool} if pool else {})


@pytest.mark.parametrize(
    ("options", "nodes", "wanted", "threads"),
    [
        ({}, [node(8)], [], [4, 4]),
        ({}, [node(0), node(12, "prefill"), node(4, "decode")], ["prefill", "decode"], [12, 4]),
        ({}, [node(12, "prefill"), node(4)], ["prefill", "!prefill"], [12, 4]),
        ({}, [node(0), node(12, "decode")], ["decode"], [6, 6]),
        ({"prefill": 0}, [node(8)], [], [8]),
        ({"prefill": 0}, [node(2, "prefill"), node(4, "decode")], ["prefill", "decode"], [4]),
        ({"pool_label": "pool", "decode_cpus": 6}, [node(8)], ["prefill", "decode"], [1, 6]),
    ],
)
def test_each_pool_is_sized_for_its_own_nodes(config, options, nodes, wanted, threads):
    settings = ServeSettings(model="m", **options)
    selectors, nodes = select_nodes(settings.pool_label, nodes)
    assert [selector["pool"] for selector in selectors.values()] == wanted
    layout = plan_cluster(settings, config, nodes)
    assert [group.ranks[0].threads for group in layout.groups] == threads


def test_pools_do_not_share_the_first_gpu_to_join(config):
    _, nodes = select_nodes("pool", [node(4, "prefill", gpus=1)])
    layout = plan_cluster(ServeSettings(model="m", pool_label="pool"), config, nodes)
    assert (len(layout.groups), layout.gpus_per_shard) == (2, 1)


def test_a_missing_label_is_named():
    assert describe({"pool": "decode"}) == " on a node with the label pool=decode"
    assert describe({"pool": "!decode"}) == " on a node without the label pool=decode"


def test_groups_that_may_come_later_have_cores_of_their_own(config):
    settings = ServeSettings(model="m", max_decode=3)
    machine = Machine(tuple((core,) for core in range(4)), 64 * GIB)
    bounds = Bounds(settings, plan_machine(at_maximum(settings), config, machine))
    assert [group.id for group in bounds.first.groups] == ["prefill-0", "decode-0"]
    assert [group.ranks[0].cores for group in bounds.groups.values()] == [(0,), (1,), (2,), (3,)]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"decode": 3, "max_decode": 2}, "--max-decode 2 is less than --decode 3"),
        ({"prefill": 0, "disaggregate": "always"}, "always needs a prefill pool"),
        ({"prefill": 0, "prefill_tp_size": 2}, "--prefill-tp-size has no pool"),
        ({"scale_down_delay": 5}, "--scale-down-delay needs"),
        ({"pool_label": "pool"}, "--pool-label applies only under"),
        ({"resource_timeout": 5}, "--resource-timeout applies only under"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(options, named):
    with pytest.raises(StartupError, match=named):
        Deployment(ServeSettings(model="m", **options))
