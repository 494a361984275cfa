from itertools import pairwise

from orchestrator.router.policy.thresholds import ROLE_REVERSAL_SECONDS
from tests.support.simulated import deployment, poisson
from wire_protocol.ranks import Role

READING = {"rate": 5.0, "prompts": (300, 400), "outputs": (22, 26)}
WRITING = {"rate": 7.0, "prompts": (8, 16), "outputs": (140, 160)}


def watch(world):
    """The size of the prefill pool, with the time of each change."""
    history = [(0.0, 3)]

    def look():
        if (size := len(world.lifecycle.fleet.pool(Role.PREFILL, None))) != history[-1][1]:
            history.append((world.now, size))
        world.after(0.25, look)

    look()
    return history


def test_roles_follow_a_shift_and_do_not_flap():
    world = deployment("auto", 3, 3)
    history = watch(world)
    world.play(poisson(150, **READING))
    reading = history[-1][1]
    world.play(poisson(300, **WRITING))
    assert reading >= 4 and 1 <= history[-1][1] <= 2
    moves = [(time, size > before) for (_, before), (time, size) in pairwise(history)]
    reversals = [b[0] - a[0] for a, b in pairwise(moves) if a[1] != b[1]]
    assert len(reversals) <= 2 and min(reversals) >= ROLE_REVERSAL_SECONDS


def test_roles_that_were_set_by_hand_stay():
    world = deployment("auto", 3, 3)
    groups = world.lifecycle.fleet.groups
    groups["decode-3"].role_is_fixed = groups["decode-4"].role_is_fixed = True
    world.play(poisson(100, **READING))
    assert [name for name, group in groups.items() if group.role == Role.DECODE] == [
        "decode-3",
        "decode-4",
    ]


def test_always_moves_no_role():
    world = deployment("always", 3, 3)
    history = watch(world)
    world.play(poisson(60, **READING))
    assert history == [(0.0, 3)]
