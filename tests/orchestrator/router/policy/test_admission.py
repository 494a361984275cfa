import pytest

from orchestrator.router.policy.load_stats import Size
from orchestrator.router.policy.thresholds import OVERDUE_SECONDS
from tests.support.simulated import deployment, finish, fresh, poisson

CAPACITY = 2.5  # requests a second, of `poisson`'s mix on two workers


@pytest.mark.parametrize("targets", [{}, {"ttft": 3.0}])
def test_goodput_holds_level_under_a_long_overload(targets):
    def served_in_time(rate):
        return rate * deployment(**targets).play(poisson(round(100 * rate), rate))

    assert served_in_time(3 * CAPACITY) > 0.9 * served_in_time(CAPACITY) > 0.7 * CAPACITY


@pytest.mark.parametrize("disaggregate", ["auto", "always", "never"])
def test_default_targets_refuse_nothing(disaggregate):
    world = deployment(disaggregate)
    clients = [world.submit(fresh(100 + 10 * n), 30) for n in range(40)]
    finish(world)
    assert world.missed > 20
    assert all(len(client.job.choices[0].tokens) == 30 for client in clients)


def test_a_target_that_is_set_refuses_at_once_and_serves_the_rest_in_time():
    world = deployment(ttft=1.0)
    clients = [world.submit(fresh(128), 30) for _ in range(20)]
    refused = world.missed
    finish(world)
    assert 12 <= refused < 18 and sum(client.met for client in clients) == 20 - refused


def test_a_late_request_is_not_starved_by_new_ones():
    world = deployment()
    burst = [world.submit(fresh(500), 8) for _ in range(8)]
    world.play(poisson(600, 6.0, prompts=(200, 300), outputs=(8, 8)))
    assert not all(client.met for client in burst)
    assert max(client.ttft for client in burst) < OVERDUE_SECONDS + 40


def test_under_overload_the_largest_give_way():
    world, clients = deployment(), {100: [], 900: []}
    for number, item in enumerate(poisson(200, 4.0)):
        prompt = 100 if number % 4 else 900
        world.after(item.arrival, lambda n=prompt: clients[n].append(world.submit(fresh(n), 30)))
    world.run(until=lambda: world.met + world.missed == 200)
    small, large = ([client.met for client in each] for each in clients.values())
    assert sum(small) > 0.75 * len(small) and 0 < sum(large) < 0.4 * len(large)


def test_a_large_request_does_not_give_way_to_a_lower_priority():
    load_stats = deployment().lifecycle.placer.load_stats
    for _ in range(30):
        load_stats.count_arrival(Size(0, 0.3), 0.3, now=1.0)
    load_stats.take(now=1.0)
    assert load_stats.load_below(Size(0, 2.0)) > 1 and load_stats.load_below(Size(-1, 2.0)) == 0
