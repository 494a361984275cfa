import asyncio
from unittest.mock import Mock

from orchestrator.routing.lifecycle import Lifecycle
from orchestrator.routing.router import Router
from orchestrator.routing.targets import Targets
from tests.support.cluster import SECRET, until
from wire_protocol.mailbox import Mailbox
from wire_protocol.outputs import StepOutput


def test_a_bug_is_logged_and_ends_neither_of_the_routers_loops(monkeypatch, caplog):
    broken = {name: Mock(side_effect=KeyError(name)) for name in ("tick", "on_output")}
    for name, method in broken.items():
        monkeypatch.setattr(Lifecycle, name, method)

    async def run():
        sizes = {"context_length": 16, "expected_ranks": 1}
        async with Router(
            host="127.0.0.1", secret=SECRET, disaggregate="auto", targets=Targets(), **sizes
        ) as router:
            rank = Mailbox("127.0.0.1", SECRET)
            try:
                for _ in range(2):
                    rank.send(router.address, StepOutput("", [], 0, {}))
                await until(lambda: all(method.call_count > 1 for method in broken.values()), 30)
            finally:
                rank.close()

    asyncio.run(run())
    assert all(f"KeyError: '{name}'" in caplog.text for name in broken)
