"""Chosen failures, on the simulated clock, where the outcome is exact."""

import itertools

import pytest

from orchestrator.router.lifecycle import MAX_FAILED_ATTEMPTS
from orchestrator.router.policy.targets import Targets
from tests.simulation.faults import Client, FaultyWorld, Layout
from tests.support.cluster import make_request
from wire_protocol.dispatch import Dispatch, Phase
from wire_protocol.errors import RankError
from wire_protocol.ranks import SILENCE_SECONDS, Role
from wire_protocol.rooms import Commit


class Patient(Client):
    error = None

    def stop(self, choices):
        pass

    def on_error(self, error):
        self.error = error
        self.open.clear()


def start(world_class=FaultyWorld, **layout):
    world = world_class(0, Layout(**layout))
    world.run(until=lambda: world.now > 0.8)
    return world


def ask(world, length=40, tokens=20, n=1, **fields):
    request = make_request(world.random_tokens(length), tokens, {"n": n}, **fields)
    request.created_time = world.now
    return Patient(world, request)


def settle(world, seconds):
    deadline = world.now + seconds
    world.run(until=lambda: world.settled() or world.now > deadline)
    assert world.settled()


def node_of(world, role):
    return next(node for node in world.nodes.values() if node.identity.settings.role == role)


def after_events(world, count):
    events = itertools.count()
    world.run(until=lambda: next(events) == count)


@pytest.mark.parametrize("role", Role)
def test_either_leg_may_die_at_any_step_and_no_timer_is_needed(role):
    for moment in range(45):
        world = start()
        client = ask(world, tokens=6, n=2)
        after_events(world, moment)
        node = node_of(world, role)
        del world.nodes[node.address]
        view = next(view for view in world.lifecycle.fleet if view.address == node.address)
        world.lifecycle.on_death(view, world.now)
        settle(world, 0.9)
        assert client.received == [6, 6]


def test_an_abort_at_any_step_frees_both_legs_within_the_step_in_progress():
    for moment in range(45):
        world = start()
        client = ask(world, n=2)
        after_events(world, moment)
        world.lifecycle.stop(client.job, client.job.choices)
        settle(world, 0.05)


def test_the_router_hears_of_freed_pages_without_waiting_for_a_heartbeat():
    world = start(chunk=2)
    client = ask(world, length=300)
    world.run(until=lambda: all(view.load.held_pages for view in world.lifecycle.fleet))
    world.lifecycle.stop(client.job, client.job.choices)
    settle(world, 0.05)
    arrived = []
    world.after(0.002, lambda: arrived.append(True))
    world.run(until=lambda: arrived)
    assert not any(view.load.held_pages for view in world.lifecycle.fleet)


def test_the_commit_carries_first_tokens_that_prefill_never_delivered():
    class MutePrefill(FaultyWorld):
        def send(self, sender, to, message):
            if not (sender.host == "prefill-0" and getattr(message, "events", None)):
                super().send(sender, to, message)

    world = start(MutePrefill)
    client = ask(world, n=3)
    settle(world, 1)
    assert client.received == [20] * 3 and client.job.attempts_started == 1


def test_nothing_is_decoded_without_a_commit():
    class LostCommits(FaultyWorld):
        def send(self, sender, to, message):
            if not isinstance(message, Commit):
                super().send(sender, to, message)

    world = start(LostCommits)
    client = ask(world)
    settle(world, 3)
    assert client.received == [20] and not world.seen["HandoffReport"]


def test_a_long_step_is_not_taken_for_death_but_a_stuck_one_restarts_its_rank():
    class Slow(FaultyWorld):
        seconds = 0

        def compute(self, node, batch):
            delay = self.seconds if node.identity.settings.role == Role.DECODE else 0
            self.after(delay, lambda: FaultyWorld.compute(self, node, batch))

        def visit(self, node, action):
            try:
                super().visit(node, action)
            except RankError:
                self.seconds = 0  # its successor is well
                self.crash(node)

    for seconds, attempts in [(10 * SILENCE_SECONDS, 1), (500, 2)]:
        world = start(Slow)
        world.seconds = seconds
        client, node = ask(world, tokens=3), node_of(world, Role.DECODE)
        settle(world, 600)
        assert (node.address in world.nodes) == (attempts == 1)
        assert client.received == [3] and client.job.choices[0].route.attempts == attempts


def test_a_request_that_kills_every_worker_it_touches_is_given_up():
    class Fragile(FaultyWorld):
        def compute(self, node, batch):
            if any(span.sequence.request.cache_salt == "poison" for span in batch.spans):
                self.crash(node)
            else:
                super().compute(node, batch)

    world = start(Fragile)
    poison = ask(world, cache_salt="poison")
    settle(world, 60)
    assert poison.error.status == 500 and poison.job.attempts_started == MAX_FAILED_ATTEMPTS
    innocent = ask(world)
    settle(world, 10)
    assert innocent.received == [20]


def test_ranks_whose_pools_are_full_of_offers_to_each_other_do_not_deadlock():
    world = start(pages=4)
    clients = []
    for _ in range(2):
        clients.append(ask(world, length=50, tokens=10))
        for node in world.nodes.values():
            world.swap_role(node)
    settle(world, 1.5)
    assert world.seen["revoked"] and [client.received for client in clients] == [[10], [10]]


def test_a_drain_recomputes_no_prompt():
    class Counting(FaultyWorld):
        computed = 0

        def compute(self, node, batch):
            self.computed += sum(span.end - span.start for span in batch.spans)
            super().compute(node, batch)

    world = start(Counting)
    client = ask(world, length=70, tokens=30)
    world.run(until=lambda: client.received[0] == 12)
    world.drain(node_of(world, Role.DECODE))
    settle(world, 2)
    assert client.job.choices[0].route.decode_worker == "prefill-0"
    assert world.computed <= 70 + 29 + 1  # the row that was in flight is done again


def test_a_drain_moves_a_shared_prompt_once():
    world = start()
    client = ask(world, length=64, tokens=100, n=3)
    world.run(until=lambda: min(client.received) >= 3)
    world.flush(node_of(world, Role.PREFILL))
    world.lifecycle.fleet.set_draining(world.lifecycle.fleet.groups["decode-0"], True)
    settle(world, 10)
    routes = [choice.route for choice in client.job.choices]
    assert {route.decode_worker for route in routes} == {"prefill-0"}
    assert sum(route.transferred_tokens >= 64 for route in routes) == 1


def test_a_pinned_request_waits_for_its_rank_and_then_gets_503():
    world = start(dp_sizes=(1, 2), targets=Targets(timeout=20))
    del world.nodes[next(a for a, n in world.nodes.items() if n.identity.settings.dp_rank == 1)]
    pinned, free = ask(world, data_parallel_rank=1), ask(world)
    settle(world, 21)
    assert pinned.error.status == 503 and world.now > 20 and free.received == [20]


def test_a_request_ends_at_the_timeout():
    world = start(targets=Targets(timeout=0.5))
    client = ask(world, tokens=300)
    settle(world, 1)
    assert client.error.status == 504 and client.received[0] > 0


def test_rooms_are_unique_and_name_the_prefill_rank():
    rooms = []

    class Recording(FaultyWorld):
        def send(self, sender, to, message):
            if isinstance(message, Dispatch) and message.phase == Phase.PREFILL:
                node = self.nodes.get(to)
                assert not node or message.leg.room % 3 == node.identity.settings.dp_rank
                rooms.append(message.leg.room)
            super().send(sender, to, message)

    world = start(Recording, dp_sizes=(3, 2))
    clients = [ask(world, n=2, data_parallel_rank=index % 2) for index in range(20)]
    world.after(0.2, lambda: world.crash(node_of(world, Role.PREFILL)))
    settle(world, 60)
    assert all(client.received == [20, 20] for client in clients)
    assert [c.job.choices[1].route.decode_dp_rank for c in clients] == [0, 1] * 10
    assert len(set(rooms)) == len(rooms) > 10 and all(0 < room < 2**63 for room in rooms)


def test_ranks_free_everything_when_their_router_goes_silent():
    world = start()
    ask(world, tokens=300)
    world.run(until=lambda: world.seen["HandoffReport"])
    node = node_of(world, Role.DECODE)
    world.compute = lambda *_: None  # so that it cannot simply finish
    world.lifecycle.tick = lambda now: None
    world.run(until=lambda: world.now > 15)
    assert not node.rank.running
