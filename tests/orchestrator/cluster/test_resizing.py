import asyncio
from unittest.mock import AsyncMock, Mock

from orchestrator import serve
from orchestrator.routing.scaling import Changes
from wire_protocol.settings import ServeSettings


def test_one_failed_call_to_ray_does_not_end_scaling(monkeypatch):
    monkeypatch.setattr(serve, "RETRY_SECONDS", 0)
    monkeypatch.setattr(serve, "SCALING_SECONDS", 0)
    router, changes = Mock(closing=False), Changes(start=["decode-1"])
    router.scaler().decide.return_value = changes
    deployment = AsyncMock()
    deployment.evicted.side_effect = [ConnectionError, []]
    deployment.apply.side_effect = lambda _: setattr(router, "closing", True)
    asyncio.run(serve.RayServer(ServeSettings(model="m"), None)._scale(deployment, router))
    deployment.apply.assert_awaited_once_with(changes)
