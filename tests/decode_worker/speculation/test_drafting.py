import math

from decode_worker.speculation.drafting import Drafting
from engine_core.batch import MAX_ROWS_WITH_DRAFTS, Batch, Span
from engine_core.kv_cache.page_pool import PagePool
from engine_core.runner.cost_model import work_of
from tests.support.sampling import make_sequence
from wire_protocol.costs import Costs
from wire_protocol.outputs import Token

COSTS = Costs(0.009, 0.002, 0.0007, 0, 0, 0, 48)
SMALL_MODEL = Costs(0.001, 0.0002, 0.0001, 0, 0, 0, 48)
GPU = Costs(0.005, 8e-6, 2e-6, 1e-9, 4e-8, 0, 2048)
QUOTING = [*range(100, 160), *range(100, 140)]
NOVEL = list(range(100))


def streams(pages, tokens, count=1, max_new_tokens=500):
    spans = []
    for index in range(count):
        sequence = make_sequence([index, *tokens[:-1]], tokens[-1:], max_new_tokens=max_new_tokens)
        assert pages.admit(sequence, 0, 0)
        pages.advance(sequence, len(tokens))
        spans.append(Span(sequence, len(tokens), len(tokens) + 1, 1))
    return Batch(spans)


def drafted(tokens, count=1, seconds=math.inf, total_pages=999, **fields):
    pages = PagePool(total_pages, "")
    batch = streams(pages, tokens, count, **fields)
    Drafting(pages, 8).add(batch, COSTS, seconds, spare=0)
    return batch


def test_a_lone_quotation_gets_a_long_draft_and_new_text_none():
    assert drafted(QUOTING).spans[0].draft[:6] == list(range(140, 146))
    assert drafted(NOVEL).spans[0].draft == []


def test_drafts_shorten_as_streams_fill_the_step():
    lengths = [len(drafted(QUOTING, count).spans[0].draft) for count in (1, 4, 60)]
    assert lengths[0] > lengths[1] > lengths[2] == 0


def test_a_draft_keeps_within_the_time_the_answer_and_the_pool():
    assert 0.02 - 0.0027 < COSTS.of(work_of(drafted(QUOTING, seconds=0.02))) <= 0.02
    assert len(drafted(QUOTING, max_new_tokens=4).spans[0].draft) == 2
    assert len(drafted([*[0] * 9, *QUOTING], total_pages=7).spans[0].draft) == 2


def run_model(drafting, pages, sequence, steps, right):
    """Returns each step's question to the draft model."""
    asks = []
    for _ in range(steps):
        assert pages.grow(sequence, sequence.computed)
        span = Span(sequence, sequence.computed, len(sequence.tokens), 1)
        drafting.add(Batch([span]), COSTS, math.inf, spare=0)
        asks.append(span.ask)
        span.draft = [0] * span.ask.tokens if span.ask else []
        drawn = 1 + right * len(span.draft)
        drafting.learn(span, [Token(1)] * drawn)
        sequence.tokens += range(1000 + len(sequence.tokens), 1000 + len(sequence.tokens) + drawn)
        pages.advance(sequence, len(sequence.tokens) - 1)
    return asks


def test_a_draft_model_catches_up_in_chunks_and_is_dropped_while_it_misses():
    pages = PagePool(999, "")
    sequence, drafting = streams(pages, NOVEL).spans[0].sequence, Drafting(pages, 8, SMALL_MODEL)
    asks = run_model(drafting, pages, sequence, 200, right=False)
    assert [(ask.start, ask.end, ask.tokens > 0) for ask in asks[:3]] == [
        (0, 50, False),
        (50, 100, False),
        (100, 103, True),
    ]
    assert 0 < sum(ask.tokens for ask in asks[100:] if ask) < 25
    assert run_model(drafting, pages, sequence, 40, right=True)[-1].tokens == 8


def test_a_long_prompt_is_not_read_again_for_a_short_answer():
    pages = PagePool(999, "")
    sequence = streams(pages, list(range(4000)), max_new_tokens=20).spans[0].sequence
    assert not any(run_model(Drafting(pages, 8, SMALL_MODEL), pages, sequence, 10, right=True))


def test_guesses_that_cost_next_to_nothing_fill_the_rows_that_a_step_may_have():
    pages = PagePool(999, "")
    batch = streams(pages, QUOTING, 60)
    Drafting(pages, 8).add(batch, Costs(0.005, 1e-9, 0, 0, 0, 0, 48), 0.045, spare=0)
    assert work_of(batch).tokens == MAX_ROWS_WITH_DRAFTS


def test_the_draft_model_is_not_run_for_one_stream_among_many():
    pages = PagePool(999, "")
    batch = streams(pages, NOVEL, 32, max_new_tokens=2)
    batch.spans[:1] = streams(pages, NOVEL).spans
    Drafting(pages, 8, Costs(0.001, 1e-6, 1e-6, 0, 0, 0, 2048)).add(batch, GPU, 0.045, spare=0)
    assert not any(span.ask for span in batch.spans)


def test_a_draft_model_reads_a_long_context_within_the_time():
    pages, model = PagePool(999, ""), Costs(1e-4, 1e-9, 0, 1e-8, 0, 0, 2048)
    batch = streams(pages, list(range(8000)))
    Drafting(pages, 8, model).add(batch, COSTS, 0.02, spare=0)
    assert 2 < batch.spans[0].ask.end < 0.02 / (model.pair * 8000)


def test_a_draft_beyond_a_step_in_flight_goes_on_from_that_steps_own():
    def following(in_flight):
        pages = PagePool(999, "")
        first = streams(pages, QUOTING).spans[0]
        first.draft, first.sequence.in_flight = in_flight, [first]
        span = Span(first.sequence, first.reach, first.reach + 1, 1, awaits_token=True)
        Drafting(pages, 8).add(Batch([span]), GPU, math.inf, spare=0)
        return span.draft[:2]

    assert following([]) == [141, 142]
    assert following([140, 141]) == [143, 144]
    assert following([140, 7]) == []


def test_right_guesses_that_a_slow_grammar_wastes_are_given_up():
    pages, guessed = PagePool(999, ""), []
    sequence, drafting = streams(pages, [7] * 50).spans[0].sequence, Drafting(pages, 8)
    for _ in range(60):
        assert pages.grow(sequence, sequence.computed)
        span = Span(sequence, sequence.computed, len(sequence.tokens), 1)
        drafting.add(Batch([span]), COSTS, math.inf, spare=0)
        guessed.append(len(span.draft))
        drafting.learn(span, [Token(7)])
        pages.advance(sequence, len(sequence.tokens))
        sequence.tokens.append(7)
    assert guessed[0] > 5 and sum(guessed[30:]) < 20
