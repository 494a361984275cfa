from statistics import fmean

import pytest

from orchestrator.router.policy.thresholds import SUSTAINED_IDLE_SECONDS
from tests.support.simulated import deployment, finish, fresh, poisson, route, sustain_load

TIGHT_GAP, LOOSE_GAP = 0.022, 0.1


def loaded(disaggregate, gap):
    world = deployment(disaggregate, 3, 3, gap=gap)
    sustain_load(world)
    return world


def test_where_mixing_is_cheap_auto_does_just_as_colocated_ranks_do():
    items = poisson(120, 9.0)
    auto, colocated = loaded("auto", LOOSE_GAP), loaded("never", LOOSE_GAP)
    assert (auto.play(items), auto.now) == (colocated.play(items), colocated.now)


def test_where_it_is_dear_streams_leave_ranks_free_for_long_steps():
    def play(disaggregate):
        world, free = loaded(disaggregate, TIGHT_GAP), []
        for second in range(5, 25):
            ranks = world.lifecycle.fleet
            world.after(second, lambda r=ranks: free.append(sum(not n.load.streams for n in r)))
        return world.play(poisson(150, 5.5, prompts=(200, 400), outputs=(40, 60))), fmean(free)

    (auto, free), (colocated, free_if_colocated) = play("auto"), play("never")
    assert auto > colocated and free > free_if_colocated + 1.5


def test_load_is_found_to_be_sustained_and_handoffs_resume_after_it():
    world = deployment("auto", 3, 3, gap=LOOSE_GAP)
    world.play(poisson(120, 8.0))
    assert world.lifecycle.placer.load_stats.is_sustained
    finish(world)
    calm = world.now + SUSTAINED_IDLE_SECONDS + 0.5
    world.run(until=lambda: world.now > calm)
    client = world.submit(fresh(100), 30)
    finish(world)
    assert route(client).transferred_tokens == 100


@pytest.mark.parametrize(("output", "is_packed"), [(8, False), (100, True)])
def test_only_a_long_answer_joins_the_packed_streams(output, is_packed):
    world = loaded("auto", TIGHT_GAP)
    talker, later = world.submit(fresh(16), 400), world.now + 2
    world.run(until=lambda: world.now > later)
    client = world.submit(fresh(200), output)
    finish(world)
    assert (route(client).decode_worker == route(talker).decode_worker) == is_packed
