"""What the router knows of its ranks becomes true again after a fault."""

import pytest
from msgspec.structs import replace

from tests.simulation.faults import FaultyWorld
from tests.simulation.test_scenarios import Patient, ask, node_of, settle, start
from wire_protocol.commands import CommandCall, FlushCache
from wire_protocol.outputs import StepOutput
from wire_protocol.ranks import SILENCE_SECONDS, Heartbeat, Role


class Lossy(FaultyWorld):
    def loses(self, message):
        return False

    def send(self, sender, to, message):
        self.seen["whole cache"] += isinstance(message, StepOutput) and message.cache_is_whole
        if not self.loses(message):
            super().send(sender, to, message)


def wait(world, seconds):
    end = world.now + seconds
    world.run(until=lambda: world.now > end)


def test_prefixes_are_found_again_after_a_silence():
    world = start(Lossy, groups=(3, 1))
    clients = [ask(world, length=65) for _ in range(6)]
    settle(world, 5)
    assert not world.seen["whole cache"]
    world.frozen_until = dict.fromkeys(world.nodes.values(), world.now + SILENCE_SECONDS + 1)
    wait(world, SILENCE_SECONDS + 3)
    assert world.index_equals_caches() and world.seen["whole cache"] == 4
    for client in reversed(clients):
        again = Patient(world, client.request)
        settle(world, 5)
        assert again.job.record.cached_tokens == 64


def test_the_loss_of_the_last_cache_events_is_noticed():
    world = start(Lossy)
    ask(world)
    settle(world, 5)
    world.loses = lambda message: isinstance(message, StepOutput)
    world.flush(node_of(world, Role.DECODE))
    wait(world, 2)
    assert world.seen["whole cache"] > 1 and not world.index_equals_caches()
    del world.loses
    wait(world, 1)
    assert world.index_equals_caches()


def test_default_deadlines_follow_the_live_ranks_of_each_phase():
    def targets(slow, dead=None):
        world = start(groups=(2, 2))
        for address, node in list(world.nodes.items()):
            if address.host == slow:
                model = node.rank._cost_model
                model.costs, model.refit = replace(model.costs, step=1.0), lambda: None
        wait(world, 1)
        world.nodes = {at: node for at, node in world.nodes.items() if at.host != dead}
        wait(world, SILENCE_SECONDS + 1)
        record = ask(world).job.record
        return round(record.ttft_target, 6), round(record.gap_target, 6)

    ttft, gap = targets(None)
    assert targets("prefill-0", dead="prefill-0") == (ttft, gap)
    assert targets("prefill-0") == targets("prefill-1") != (ttft, gap)
    assert targets("decode-0") == targets("decode-1") != (ttft, gap)
    assert targets("prefill-0")[1] == gap and targets("decode-0")[0] == ttft


@pytest.mark.parametrize(("restart_seconds", "status"), [(150, None), (270, 503)])
def test_a_request_waits_for_as_long_as_a_restart_should_take(restart_seconds, status):
    class SlowToLoad(FaultyWorld):
        def send(self, sender, to, message):
            if isinstance(message, Heartbeat):
                message.load_seconds = 100
            super().send(sender, to, message)

    world = start(SlowToLoad)
    world.nodes.clear()
    client = ask(world)
    world.after(restart_seconds, lambda: world.start_rank("decode-0", 0, Role.DECODE))
    settle(world, 300)
    assert (client.error and client.error.status) == status


@pytest.mark.parametrize("seconds", [1, SILENCE_SECONDS + 2])
def test_a_flush_reaches_a_rank_that_was_cut_off(seconds):
    world = start(Lossy)
    ask(world)
    settle(world, 5)
    world.loses = lambda message: True
    world.lifecycle.commands.issue(FlushCache())
    wait(world, seconds)
    assert world.lifecycle.commands.owing(FlushCache()) == list(world.lifecycle.fleet)
    del world.loses
    wait(world, 1)
    assert not world.lifecycle.commands.owing(FlushCache())
    assert not any(view.beat.pages.cached for view in world.lifecycle.fleet)


def test_a_repeated_flush_spares_what_was_cached_since():
    world = start()
    node = node_of(world, Role.DECODE)
    for call_id in (7, 8):
        world.deliver(node.address, CommandCall(call_id, FlushCache()))
    ask(world)
    settle(world, 5)
    world.deliver(node.address, CommandCall(7, FlushCache()))
    assert node.rank.pages.counts().cached
