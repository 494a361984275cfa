import asyncio
import os
from unittest.mock import AsyncMock, Mock

import pytest

from orchestrator.launch.autoscaler import Changes
from orchestrator.launch.layout import CpuShare, GroupLayout
from orchestrator.launch.ray import deployment as deployment_module
from orchestrator.server import serve
from wire_protocol.config.settings import ServeSettings
from wire_protocol.ranks import Role


def test_one_failed_call_to_ray_does_not_end_scaling(monkeypatch):
    monkeypatch.setattr(serve, "RETRY_SECONDS", 0)
    monkeypatch.setattr(serve, "SCALING_SECONDS", 0)
    router, changes = Mock(closing=False), Changes(start=["decode-1"])
    monkeypatch.setattr(serve, "Scaler", lambda *_: Mock(decide=lambda *_: changes))
    deployment = AsyncMock()
    deployment.evicted.side_effect = [ConnectionError, []]
    deployment.apply.side_effect = lambda _: setattr(router, "closing", True)
    asyncio.run(serve.RayServer(ServeSettings(model="m"), Mock())._scale(deployment, router))
    deployment.apply.assert_awaited_once_with(changes)


class FlakyActors:
    """Stands in for a Ray whose next call of a kind can be made to fail."""

    def __init__(self):
        self.running, self.abandoned, self.failing = set(), set(), set()

    def add(self, group):
        self._may_fail("add")
        assert group.id not in self.running
        self.running.add(group.id)

    def remove(self, group):
        self._may_fail("remove")
        self.running.discard(group.id)
        self.abandoned.discard(group.id)

    def is_abandoned(self, group):
        return group.id in self.abandoned

    def _may_fail(self, call):
        if call in self.failing:
            self.failing.remove(call)
            raise ConnectionError


@pytest.mark.parametrize("call", ["add", "remove"])
def test_failed_starts_and_stops_are_tried_again(monkeypatch, call):
    monkeypatch.setattr(deployment_module, "RETRY_SECONDS", 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    actors = FlakyActors()

    async def run():
        async with deployment_module.Deployment(ServeSettings(model="m")) as deployment:
            groups = {name: GroupLayout(name, Role.DECODE, (CpuShare(1),)) for name in "abc"}
            deployment.bounds, deployment._actors = Mock(groups=groups), actors
            for changes, running in (
                (Changes(start=["a", "b"]), {"a", "b"}),
                (Changes(start=["c"], stop=["a"]), {"b", "c"}),
            ):
                actors.failing.add(call)
                await deployment.apply(changes)
                assert len(actors.running ^ running) == 1, "one failure holds up no other group"
                await deployment.apply(Changes())
                assert actors.running == running

            actors.abandoned.add("b")
            await deployment.mend({"c": 1}, [])
            await deployment.apply(Changes())
            assert actors.running == {"b", "c"} and not actors.abandoned

    asyncio.run(run())
