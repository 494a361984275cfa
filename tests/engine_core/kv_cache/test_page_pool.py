import random

import pytest

from engine_core.kv_cache.page_keys import extend_keys
from engine_core.kv_cache.page_pool import PagePool
from orchestrator.router.policy.prefix_index import PrefixIndex
from tests.support.sequences import make_sequence
from wire_protocol.cache_groups import CacheGroups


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


def windowed(total, *windows):
    return PagePool(total, "", groups=CacheGroups.of(windows, 16, step_tokens=16))


def prefill(table, sequence):
    assert table.admit(sequence, len(sequence.tokens) - 1, spare=0)
    reused = sequence.computed
    while sequence.computed < len(sequence.tokens):
        assert table.reserved_tokens(sequence) > sequence.computed
        table.advance(sequence, table.reserved_tokens(sequence))
    return reused


@pytest.mark.parametrize(
    ("windows", "held"), [((33,), 3), ((None, 33), 43), ((None, 33, 33, 17), 48)]
)
def test_a_sequence_keeps_only_its_windows(windows, held):
    table, sequence = windowed(64, *windows), make_sequence(range(630))
    assert table.longest_tokens >= 630
    prefill(table, sequence)
    assert table.counts().held == held


def test_a_prompt_finishes_though_a_follower_takes_its_prefix_and_every_other_page():
    table, leader, follower = windowed(12, 33), make_sequence(range(999)), make_sequence(range(999))
    assert table.admit(leader, 0, spare=0)
    table.advance(leader, table.reserved_tokens(leader))
    assert table.admit(follower, 998, spare=0) and follower.computed and not table.available
    while leader.computed < 999:
        assert table.reserved_tokens(leader) - leader.computed >= min(48, 999 - leader.computed)
        table.advance(leader, table.reserved_tokens(leader))


def test_a_handoff_reuses_a_prefix_whose_window_was_never_here():
    table, first = windowed(99, None, 33), make_sequence(range(200))
    assert table.admit_handoff(first, spare=0)
    assert len(table.targets(first, 200)) == 13 + 3
    table.arrive(first, 200)
    second = make_sequence([*range(96), *range(104)])
    assert table.lookup(second, 200) == []
    assert table.admit_handoff(second, spare=0)
    assert len(table.targets(second, 200)) == 7 + 3


@pytest.mark.parametrize("windows", [(40,), (None, 40, 40), (None, 70, 17)])
@pytest.mark.parametrize("seed", range(5))
def test_the_router_predicts_each_hit(windows, seed):
    rng, table, index = random.Random(seed), windowed(30 * len(windows), *windows), PrefixIndex()
    index.groups, hits = table.groups, 0
    for _ in range(60):
        opening = [rng.randrange(3)] * rng.choice([100, 160])
        sequence = make_sequence(opening + rng.choices(range(9), k=rng.randrange(1, 150)))
        usable = table.keys(sequence)[: (len(sequence.tokens) - 1) // 16]
        predicted = index.depth("rank", usable, len(usable))
        assert index.deepest(usable) == (predicted, {"rank": None} if predicted else {})
        assert prefill(table, sequence) == 16 * predicted
        table.release(sequence.pages)
        index.update("rank", table.take_cache_changes())
        hits += predicted > 0
    assert 0 < hits < 55
