import random

import pytest

from engine_core.kv_cache.page_keys import extend_keys
from engine_core.kv_cache.page_pool import PagePool
from tests.support.sequences import make_sequence


def compute(table, tokens, **fields):
    sequence = make_sequence(tokens, **fields)
    assert table.admit(sequence, len(sequence.tokens), spare=0)
    reused = sequence.computed
    table.advance(sequence, len(sequence.tokens))
    return sequence, reused


def keys(tokens, fingerprint="model", **fields):
    sequence = make_sequence(tokens, **fields)
    return extend_keys([], sequence.tokens, sequence.request, fingerprint, 16)


def test_a_key_covers_everything_that_shapes_its_page():
    plain = keys(range(48))
    assert keys(range(40)) == plain[:2]
    assert not set(plain) & set(keys(range(48), "other weights"))
    assert not set(plain) & set(keys(range(48), cache_salt="tenant"))
    assert not set(plain) & set(keys([7, *range(1, 48)]))
    image = keys(range(48), input_digests=[(20, b"a")])
    assert image[0] == plain[0]
    assert not set(image[1:]) & {*plain, *keys(range(48), input_digests=[(20, b"b")])}


def test_pages_are_reusable_only_once_their_kv_is_confirmed():
    table, sequence = PagePool(8, ""), make_sequence(range(32))
    table.admit(sequence, 32, spare=0)
    assert table.lookup(make_sequence(range(32)), 32) == []
    table.advance(sequence, 20)
    assert table.lookup(make_sequence(range(32)), 32) == sequence.pages[:1]


def test_eviction_takes_the_end_of_the_oldest_prefix():
    table = PagePool(6, "")
    for start in (0, 100):
        table.release(compute(table, range(start, start + 48))[0].pages)
    compute(table, range(200, 216))
    assert len(table.lookup(make_sequence(range(48)), 48)) == 2
    assert len(table.lookup(make_sequence(range(100, 148)), 48)) == 3


def test_a_shared_page_is_copied_before_it_is_written():
    table = PagePool(4, "")
    parent, _ = compute(table, range(20))
    child = make_sequence(range(21))
    table.share(parent, child, 20)
    assert table.grow(child, child.computed)
    assert child.pages[0] == parent.pages[0]
    assert table.take_copies() == [(parent.pages[1], child.pages[1])]


@pytest.mark.parametrize("seed", range(20))
def test_counts_follow_any_history(seed):
    rng, table, live = random.Random(seed), PagePool(12, ""), []
    for _ in range(200):
        sequence = make_sequence([rng.randrange(2)] * 32 + [rng.randrange(3)] * rng.randrange(40))
        if table.admit(sequence, len(sequence.tokens), spare=0):
            table.advance(sequence, rng.randint(sequence.computed, len(sequence.tokens)))
            live.append(sequence)
        if live and rng.random() < 0.6:
            table.release(live.pop(rng.randrange(len(live))).pages)
        if rng.random() < 0.05:
            table.flush()
        assert table.counts().held == len({page for held in live for page in held.pages})
