import asyncio
from unittest.mock import Mock

import pytest

from orchestrator.backends.twinpool.channel import MailboxChannel
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import Router
from tests.simulation.faults import FaultyWorld
from tests.simulation.test_scenarios import start
from tests.support.cluster import SECRET, until
from wire_protocol.errors import RequestError
from wire_protocol.mailbox import Mailbox
from wire_protocol.outputs import StepOutput


def make_router():
    sizes = {"context_length": 16, "expected_ranks": 2}
    return Router(
        MailboxChannel("127.0.0.1", SECRET), disaggregate="auto", targets=Targets(), **sizes
    )


def test_a_bug_is_logged_and_ends_neither_of_the_routers_loops(monkeypatch, caplog):
    broken = {name: Mock(side_effect=KeyError(name)) for name in ("tick", "on_output")}
    for name, method in broken.items():
        monkeypatch.setattr(Lifecycle, name, method)

    async def run():
        async with make_router() as router:
            rank = Mailbox("127.0.0.1", SECRET)
            try:
                for _ in range(2):
                    rank.send(router.address, StepOutput("", [], 0, {}))
                await until(lambda: all(method.call_count > 1 for method in broken.values()), 30)
            finally:
                rank.close()

    asyncio.run(run())
    assert all(f"KeyError: '{name}'" in caplog.text for name in broken)


def test_a_broken_link_is_named_and_keeps_the_router_from_being_ready():
    class Unlinked(FaultyWorld):
        def can_read(self, node, peer):
            return False

    router = make_router()
    for view in start(Unlinked).lifecycle.fleet:
        router._receive(view.beat)
    assert router.problem == "decode-0 rank 0 cannot read KV from prefill-0 rank 0: out of reach"
    assert not router.ready


def test_a_flush_that_a_live_rank_does_not_confirm_is_refused(monkeypatch):
    monkeypatch.setattr("orchestrator.router.commands.CONFIRM_SECONDS", 0)
    monkeypatch.setattr(MailboxChannel, "send", lambda *_: None)
    router = make_router()
    router._receive(next(iter(start().lifecycle.fleet)).beat)
    with pytest.raises(RequestError, match="prefill-0 rank 0 did not confirm") as refusal:
        asyncio.run(router.flush_cache())
    assert refusal.value.status == 503
