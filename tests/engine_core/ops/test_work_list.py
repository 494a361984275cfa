"""How attention is cut up, for random steps at an H100's size."""

import random

import numpy as np
import pytest
import torch

from engine_core.ops.cuda.attention import NARROW_TOKENS, PagedAttention
from engine_core.ops.cuda.tuning import Tuning
from engine_core.ops.cuda.work_list import WHOLE


def attention_for(heads, kv_heads):
    return PagedAttention(heads, kv_heads, 128, Tuning(90, 132), torch.device("meta"))


def segments_of(spans):
    rows = np.cumsum([0] + [end - start for start, end in spans])
    return np.array([(rows[table], table, *span) for table, span in enumerate(spans)])


@pytest.mark.parametrize("seed", range(40))
def test_each_row_sees_each_of_its_keys_once_and_the_lists_fit_a_graph(seed):
    rng = random.Random(seed)
    attention = attention_for(*rng.choice([(32, 8), (28, 4), (64, 1), (8, 8)]))
    window, spans = rng.choice([None, 128, 5000]), []
    for _ in range(rng.choice([1, 3, 60])):
        start = rng.choice([0, rng.randrange(300), rng.randrange(100_000)])
        spans.append((start, start + rng.choice([1, 1, 5, NARROW_TOKENS, 10, 77])))
    positions = [position for span in spans for position in range(*span)]
    narrow, wide, joins = lists = attention.work_lists(segments_of(spans), window)
    assert all(map(int.__le__, map(len, lists), attention.longest_lists(len(positions), True)))

    pieces = [[] for _ in positions]
    for row, tokens, _, first_key, end_key, part in [*narrow, *wide]:
        for token in range(tokens):
            pieces[row + token].append(
                (first_key, end_key, part if part == WHOLE else part + token)
            )
    joined = {row: [*range(first, first + step * n, step)] for row, first, step, n in joins}
    for row, own in enumerate(pieces):
        firsts, ends, parts = zip(*sorted(own), strict=True)
        assert firsts == (0, *ends[:-1]) and ends[-1] > positions[row]
        assert [*parts] == joined.get(row, [WHOLE])
    every_part = [part for parts in joined.values() for part in parts]
    assert len(set(every_part)) == len(every_part)
    assert max(every_part, default=0) < len(attention._parts)


@pytest.mark.parametrize(("new_tokens", "others"), [(1, 127), (32, 0)])
def test_one_long_context_is_spread_over_the_whole_gpu(new_tokens, others):
    spans = [(32768, 32768 + new_tokens)] + [(255, 256)] * others
    narrow, wide, _ = attention_for(32, 8).work_lists(segments_of(spans), None)
    assert 8 * sum(table == 0 for _, _, table, *_ in [*narrow, *wide]) >= 128
