import itertools
import math

from engine_core.batch import Batch, SpanResult
from engine_core.kv_cache.page_pool import PagePool
from prefill_worker.scheduler import PrefillScheduler
from tests.support.sequences import make_sequence
from wire_protocol.costs import Costs

COSTS = Costs(step=0, token=1, draw=0, pair=0, context=0, copy=0, chunk_tokens=64)
fresh = itertools.count()


class Harness:
    def __init__(self, pages=1000, costs=COSTS, **limits):
        self.costs = costs
        self.pages = PagePool(pages, "")
        self.scheduler = PrefillScheduler(self.pages, fetch_prefix=lambda sequence: False, **limits)
        self.now = 0
        self.finished = []

    def add(self, length, **fields):
        sequence = make_sequence(itertools.islice(fresh, length), **fields)
        sequence.deadline = self.now + 5 * length
        self.scheduler.add(sequence)
        return sequence

    def step(self, seconds=math.inf):
        batch = Batch()
        self.scheduler.fill(batch, self.costs, seconds, spare=0)
        self.now += 64
        for span in batch.spans:
            self.pages.advance(span.sequence, span.end)
            if self.scheduler.advance(span, SpanResult()):
                self.pages.release(span.sequence.pages)
                self.finished.append(span.sequence)
        return batch.spans


def test_a_short_prompt_passes_a_long_one_that_has_begun():
    harness = Harness()
    long = harness.add(1000)
    harness.step()
    short = harness.add(10)
    spans = harness.step()
    assert [(s.sequence, s.start, s.end, s.draws) for s in spans] == [
        (short, 0, 10, 1),
        (long, 64, 118, 0),
    ]


def test_a_flood_of_short_prompts_starves_a_long_one_of_neither_time_nor_memory():
    harness = Harness(pages=66)
    long = harness.add(1024)
    for _ in range(200):
        harness.add(50), harness.add(50)
        harness.step()
    assert long in harness.finished
    assert harness.finished.index(long) > 20


def test_chunks_shrink_to_the_time_that_streams_leave_but_never_to_nothing():
    harness = Harness()
    harness.add(1000)
    assert [harness.step(seconds)[0].end for seconds in (20.5, -3)] == [20, 22]


def test_a_long_queue_fills_a_step_and_a_short_one_does_not_delay_its_first_prompt():
    experts = Costs(step=0.02, token=15e-6, draw=0, pair=0, context=0, copy=0, chunk_tokens=2048)

    def first_step(lengths):
        harness = Harness(costs=experts, step_tokens=8192)
        for length in lengths:
            harness.add(length)
        return sum(span.end - span.start for span in harness.step())

    assert first_step([128] * 64) > 7000
    assert first_step([128] * 100) == first_step([10_000]) == 8192
    assert first_step([600, 5000]) == 600


def test_priority_comes_before_size():
    harness = Harness()
    harness.add(10)
    urgent = harness.add(200, priority=-1)
    assert [span.sequence for span in harness.step()] == [urgent]


def test_cached_pages_never_stand_in_for_positions_that_are_scored():
    harness = Harness()
    tokens = harness.add(64).tokens
    harness.step()
    harness.scheduler.add(make_sequence(tokens, return_logprob=True, logprob_start_len=20))
    assert harness.step()[0].start == 16
