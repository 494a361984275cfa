import random

import pytest

from engine_core.batch import Batch, Span
from engine_core.runner.cost_model import FittedCostModel, work_of
from tests.support.sequences import make_sequence
from wire_protocol.costs import Costs

TRUTH = Costs(step=9e-3, token=2e-3, draw=7e-4, pair=9e-7, context=2e-6, copy=0, chunk_tokens=48)
SEQUENCE = make_sequence([0])


def random_batch(rng):
    spans = [Span(SEQUENCE, at, at + 1, 1) for at in rng.choices(range(2000), k=rng.randint(1, 16))]
    if rng.random() < 0.3:
        start = rng.randrange(2000)
        spans.append(Span(SEQUENCE, start, start + rng.randint(2, 48), 0))
    return Batch(spans)


def seeded(rng, slowdown):
    works = [work_of(random_batch(rng)) for _ in range(6)]
    return FittedCostModel([(work, slowdown * TRUTH.of(work)) for work in works], 1e-6, 48)


@pytest.mark.parametrize("seed", range(5))
def test_live_steps_correct_a_misleading_warm_up_despite_noise_and_pauses(seed):
    rng = random.Random(seed)
    model = seeded(rng, slowdown=rng.choice([0.6, 2]))
    for step in range(1000):
        batch = random_batch(rng)
        pause = 5 if rng.random() < 0.01 else 0
        model.observe_step(batch, TRUTH.of(work_of(batch)) * rng.uniform(0.9, 1.1) + pause, 1)
        if step % 20 == 0:
            model.refit()
    for _ in range(50):
        work = work_of(random_batch(rng))
        assert model.costs.of(work) == pytest.approx(TRUTH.of(work), rel=0.15)


def test_steps_on_borrowed_cores_teach_only_what_borrowing_gains():
    rng = random.Random(0)
    model = seeded(rng, slowdown=1)
    before = model.costs
    for _ in range(500):
        batch = random_batch(rng)
        model.observe_step(batch, before.of(work_of(batch)) / 1.8, width=2)
    model.refit()
    assert model.costs.speedup(2) == pytest.approx(1.8, abs=0.01)
    assert model.costs.step == before.step
