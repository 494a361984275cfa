import random
from itertools import takewhile

import pytest

from engine_core.kv_cache.page_keys import extend_keys
from orchestrator.backends.tokens.cache import FINGERPRINT, PAGE_TOKENS, CacheMirror, Salts
from orchestrator.backends.tokens.kv_events import KvEvent, dialable
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput


def request_of(tenant):
    return TokenizedGenerateReqInput(sampling_params=SamplingParams(), tenant=tenant)


def keys_of(tokens, tenant=""):
    return extend_keys([], list(tokens), request_of(tenant), FINGERPRINT, PAGE_TOKENS)


def blocks_of(tokens, salt, size):
    return [hash((salt, *tokens[:end])) for end in range(size, len(tokens) + 1, size)]


def stored(tokens, salt, size, first=0, **more):
    hashes = blocks_of(tokens, salt, size)
    return KvEvent(
        "BlockStored",
        block_hashes=hashes[first:],
        parent_block_hash=hashes[first - 1] if first else None,
        token_ids=tokens[first * size : len(hashes) * size],
        block_size=size,
        extra_keys=[None if first else [salt]],
        **more,
    )


@pytest.mark.parametrize("size", [1, 16, 48, 128])
def test_the_mirror_follows_an_engines_cache_whatever_its_block_size(size):
    rng, salts, engine, index = random.Random(size), Salts(), {}, set()
    mirror = CacheMirror(salts, None, size)
    prompts = [
        (tenant, [1] * rng.randrange(200) + [rng.randrange(9)] * rng.randrange(200))
        for tenant in "ab" * 4
    ]
    for _ in range(40):
        tenant, tokens = rng.choice(prompts)
        hashes = blocks_of(tokens, salt := salts.of(request_of(tenant)), size)
        held = len(list(takewhile(engine.__contains__, hashes)))
        mirror.apply([stored(tokens, salt, size, held)], follows_gap=False)
        for block in reversed(hashes):  # A prefix is evicted from its end.
            engine[block] = engine.pop(block, None)
        evicted = list(engine)[: rng.randrange(1 + 150 // size)]
        engine = {block: None for block in engine if block not in evicted}
        mirror.apply([KvEvent("BlockRemoved", evicted)], follows_gap=False)

        for key, is_cached in mirror.take_changes().items():
            (index.add if is_cached else index.discard)(key)
        assert len(index) == len(mirror)
        for tenant, tokens in prompts:
            hashes = blocks_of(tokens, salts.of(request_of(tenant)), size)
            cached = size * len(list(takewhile(engine.__contains__, hashes)))
            # It may count a page of a block that differs from the prompt's only after that page.
            mirrored = mirror.cached_tokens(keys_of(tokens, tenant))
            assert cached - cached % PAGE_TOKENS <= mirrored < cached + size


def test_without_events_a_rank_is_taken_to_hold_the_latest_full_blocks():
    mirror, prompts = CacheMirror(Salts(), 512, 128), [keys_of([n] * 330) for n in range(3)]
    for keys in prompts:
        mirror.assume(keys, 330)
    assert [mirror.cached_tokens(keys) for keys in prompts] == [0, 256, 256]


def test_only_the_main_pools_whole_prefixes_of_this_epoch_count():
    salts, tokens = Salts(), [1] * 64
    mirror, old = CacheMirror(salts, None, 16), salts.of(request_of(""))
    salts.epoch = "flushed"
    salt = salts.of(request_of(""))
    windowed = stored(tokens, salt, 16, group_idx=0, kv_cache_spec_sliding_window=32)
    others = [stored(tokens, each, 16, group_idx=1) for each in (old, "a client's own.flushed")]
    mirror.apply([windowed, stored(tokens, salt, 16, group_idx=1, medium="CPU"), *others], False)
    assert not mirror.cached_tokens(keys_of(tokens))

    mirror.apply([stored(tokens, salt, 16, group_idx=1)] * 2, False)
    for group, left in ((0, 1), (1, 1), (1, 0)):  # The engine holds these blocks twice.
        mirror.apply([KvEvent("BlockRemoved", windowed.block_hashes, group_idx=group)], False)
        assert mirror.cached_tokens(keys_of(tokens)) == 64 * left


@pytest.mark.parametrize(
    ("bound", "worker", "dialled"),
    [
        ("tcp://*:5557", "p1", "tcp://p1:5557"),
        ("tcp://[::]:5557", "::1", "tcp://[::1]:5557"),
        ("tcp://127.0.0.1:5557", "p1", "tcp://p1:5557"),
        ("tcp://10.0.0.2:5557", "p1", "tcp://10.0.0.2:5557"),
    ],
)
def test_a_socket_that_is_bound_to_any_address_is_dialled_at_its_workers(bound, worker, dialled):
    assert dialable(bound, worker) == dialled
