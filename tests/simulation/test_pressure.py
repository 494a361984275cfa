"""What must still hold when the router lags, queues are long, or the load never lets up."""

from orchestrator.router.policy.thresholds import OVERDUE_SECONDS
from tests.simulation.faults import FaultyWorld
from tests.simulation.test_scenarios import ask, settle, start
from wire_protocol.ranks import Role


def test_a_handoff_is_not_repeated_because_the_router_hears_of_it_late():
    class Backlogged(FaultyWorld):
        lag = 0

        def send(self, sender, to, message):
            lag = self.lag if (sender.host, to.host) == ("decode-0", "router") else 0
            self.after(lag, lambda: FaultyWorld.send(self, sender, to, message))

    world = start(Backlogged)
    world.lag = 2
    client = ask(world)
    settle(world, 20)
    assert client.received == [20] and client.job.attempts_started == 1


def test_a_request_that_needs_a_whole_pool_is_not_starved_by_endless_small_ones():
    world = start()

    def trickle():
        ask(world, length=5, tokens=30)
        world.after(0.2, trickle)

    trickle()
    world.run(until=lambda: world.now > 2)
    large = ask(world, length=360, tokens=5)
    world.run(until=lambda: not large.open or world.now > 2 * OVERDUE_SECONDS)
    assert large.received == [5]


def test_requests_that_waited_for_a_restart_still_pass_through_admission():
    world = start()
    world.nodes.clear()
    for view in world.lifecycle.fleet:
        world.lifecycle.on_death(view, world.now)
    clients = [ask(world, tokens=3) for _ in range(200)]
    cancelled = clients.pop()
    world.lifecycle.stop(cancelled.job, cancelled.job.choices)
    world.start_rank("decode-0", 0, Role.DECODE)
    world.run(until=lambda: world.lifecycle.attempts.by_rid)
    assert len(world.lifecycle.attempts.by_rid) < 20
    settle(world, 120)
    assert all(client.received == [3] for client in clients) and not world.lifecycle.admission
