import random
from collections import defaultdict

import pytest

from engine_core.batch import PAGE_TOKENS, Span
from engine_core.kv_cache.page_tables import SequenceTables
from tests.support.sequences import make_sequence


def last_span(sequence):
    end = len(sequence.pages) * PAGE_TOKENS
    return Span(sequence, end - 1, end, 1)


def with_pages(pages):
    sequence = make_sequence([0])
    sequence.pages = pages
    return sequence


@pytest.mark.parametrize("seed", range(10))
def test_the_shards_tables_follow_sequences_that_come_go_grow_and_copy(seed):
    rng, tables, shard = random.Random(seed), SequenceTables(99), defaultdict(list)
    sequences = []
    for _ in range(200):
        sequences = [each for each in sequences if rng.random() < 0.95]
        sequences.append(with_pages(rng.choices(range(99), k=rng.randrange(1, 5))))
        stepping = [each for each in sequences if rng.random() < 0.9][:8]
        for sequence in stepping:
            if rng.random() < 0.3:
                sequence.pages[len(sequence.pages) - rng.randrange(2) :] = [rng.randrange(99)]
        indices, writes = tables.assign([*map(last_span, stepping)])
        for table, first, pages in writes:
            shard[table][first:] = pages
        assert [shard[index] for index in indices] == [each.pages for each in stepping]
        assert max(indices, default=0) < 8


def test_only_a_new_page_is_sent():
    tables, sequence = SequenceTables(999), with_pages([*range(500)])
    tables.assign([last_span(sequence)])
    assert tables.assign([last_span(sequence)]) == ([0], [])
    sequence.pages.append(700)
    assert tables.assign([last_span(sequence)]) == ([0], [(0, 500, [700])])


@pytest.mark.parametrize("page", [-1, 4])
def test_a_page_outside_the_pool_reaches_no_kernel(page):
    with pytest.raises(IndexError):
        SequenceTables(4).assign([last_span(with_pages([0, page]))])
