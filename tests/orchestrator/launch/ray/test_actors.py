import subprocess
import sys

# In a process of its own, since a private cluster changes its process's environment.
ASK_FOR_TOO_MUCH = """
import time

from orchestrator.launch.ray.connection import private_cluster
from orchestrator.launch.layout import CpuShare, GroupLayout, Layout
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role
from wire_protocol.request import Address
from wire_protocol.config.settings import EngineOptions

with private_cluster(1):
    from orchestrator.launch.ray.actors import RankActors
    from orchestrator.launch.ray.placement import Site

    layout = Layout((GroupLayout("decode-0", Role.DECODE, (CpuShare(4), CpuShare(4))),), 64, 64)
    site = Site(reserve_threads=True, placement_seconds=0)
    given = layout, site, EngineOptions(model="m"), Address("127.0.0.1", 0), b""
    try:
        RankActors(*given).check_start()
    except StartupError as error:
        print(error)

    import ray

    group = layout.groups[0]
    actors = RankActors(*given)
    assert not actors.is_abandoned(group)
    ray.kill(actors._actors[group][0])
    while not actors.is_abandoned(group):
        time.sleep(0.05)
"""


def test_resources_that_never_come_are_named_and_an_actor_that_ray_gave_up_is_noticed():
    result = subprocess.run(
        [sys.executable, "-c", ASK_FOR_TOO_MUCH], capture_output=True, text=True, check=True
    )
    assert "Ray has not found 8 CPU for decode-0. The cluster has 1 CPU" in result.stdout
