"""Routing among decode groups alone, as under `--prefill 0`."""

from collections import Counter

import pytest

from tests.support.simulated import deployment, finish, fresh, poisson, route
from wire_protocol.ranks import Role

MODES = ["auto", "never"]


@pytest.mark.parametrize("disaggregate", MODES)
@pytest.mark.parametrize("groups", [1, 3, 16])
def test_a_burst_is_spread_evenly_with_no_handoff(disaggregate, groups):
    world = deployment(disaggregate, 0, groups)
    clients = [world.submit(fresh(60), 40) for _ in range(4 * groups)]
    finish(world)
    assert all(client.met and not route(client).bootstrap_room for client in clients)
    taken = Counter(route(client).decode_worker for client in clients)
    assert len(taken) == groups and max(taken.values()) <= 5


@pytest.mark.parametrize("disaggregate", MODES)
def test_streams_that_arrive_one_by_one_are_spread_too(disaggregate):
    world, clients = deployment(disaggregate, 0, 4), []
    for _ in range(12):
        clients.append(world.submit(fresh(16), 1000))
        world.run(until=lambda: clients[-1].ttft is not None)
    assert set(Counter(route(client).decode_worker for client in clients).values()) == {3}


@pytest.mark.parametrize("gap", [0.022, 0.1])
def test_auto_serves_as_colocated_ranks_do_and_makes_no_prefill_pool(gap):
    items = poisson(100, 6.0, prompts=(300, 400))
    auto, colocated = (deployment(mode, 0, 4, gap=gap) for mode in MODES)
    assert (auto.play(items), auto.now) == (colocated.play(items), colocated.now)
    assert not auto.lifecycle.fleet.pool(Role.PREFILL, None)


@pytest.mark.parametrize("disaggregate", MODES)
def test_a_later_turn_finds_its_history(disaggregate):
    world, openings = deployment(disaggregate, 0, 3), [fresh(320) for _ in range(3)]
    firsts = [world.submit(opening, 20) for opening in openings]
    finish(world)
    later = world.submit(openings[2] + fresh(20), 8)
    finish(world)
    assert route(later).decode_worker == route(firsts[2]).decode_worker
    assert later.job.record.cached_tokens == 320


def test_only_an_operator_makes_a_prefill_pool_and_it_does_not_grow():
    world = deployment("auto", 0, 4)
    fleet = world.lifecycle.fleet
    fixed, moved, *_ = fleet.groups.values()
    fixed.role_is_fixed = True
    fleet.set_role(fixed, Role.PREFILL)
    fleet.set_role(moved, Role.PREFILL)  # as if it had followed a prefill group that has now gone
    world.play(poisson(60, 4.0, prompts=(300, 400), outputs=(22, 26)))
    assert [rank.group for rank in fleet.pool(Role.PREFILL, None)] == [fixed]
