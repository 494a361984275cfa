import itertools

from engine_core.batch import Batch, SpanResult
from engine_core.pages import PageTable
from prefill_worker.scheduler import PrefillScheduler
from tests.support.sequences import make_sequence

fresh = itertools.count()


class Harness:
    def __init__(self, pages=1000):
        self.pages = PageTable(pages, "")
        self.scheduler = PrefillScheduler(self.pages)
        self.finished = []

    def add(self, length, **fields):
        sequence = make_sequence(itertools.islice(fresh, length), **fields)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        batch = Batch()
        self.scheduler.fill(batch, 64, spare=0, admitting=True)
        for span in batch.spans:
            self.pages.advance(span.sequence, span.end)
            if self.scheduler.advance("", span, SpanResult()):
                self.pages.release(span.sequence.pages)
                self.finished.append(span.sequence)
        return batch.spans


def test_a_short_prompt_passes_a_long_one_that_has_begun():
    harness = Harness()
    long = harness.add(1000)
    harness.step()
    short = harness.add(40)
    spans = harness.step()
    assert [(s.sequence, s.start, s.end, s.draws) for s in spans] == [
        (short, 0, 40, 1),
        (long, 64, 88, 0),
    ]


def test_a_flood_of_short_prompts_starves_a_long_one_of_neither_time_nor_memory():
    harness = Harness(pages=66)
    long = harness.add(1024)
    for _ in range(120):
        harness.add(50), harness.add(50)
        harness.step()
    assert long in harness.finished
    assert harness.finished.index(long) > 20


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
