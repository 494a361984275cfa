import random

import pytest

from engine_core.config.cache_spec import CacheSpec, group_layers, page_bytes_per_token

WINDOW, FULL = CacheSpec(8, 256, 1024), CacheSpec(2, 512)


@pytest.mark.parametrize(
    ("specs", "sizes"),
    [
        ([FULL] * 7, [7]),
        ([CacheSpec(8, 64, 128), CacheSpec(8, 64)] * 18, [18, 18]),
        (([WINDOW] * 5 + [FULL]) * 5, [5, 3, 3, 3, 3, 3, 3, 3, 2, 2]),
    ],
)
def test_the_groups_of_real_shapes(specs, sizes):
    groups = group_layers(specs)
    assert [len(group.layers) for group in groups] == sizes
    assert groups[0].spec.window is None


@pytest.mark.parametrize("seed", range(30))
def test_each_layer_that_stores_is_in_one_page_that_holds_it(seed):
    rng = random.Random(seed)
    kinds = [CacheSpec(2 ** rng.randrange(4), 16 * rng.randint(1, 32), w) for w in (None, 9, 70)]
    specs = [*rng.choices(kinds, k=rng.randint(1, 60))]
    specs.append(CacheSpec(specs[0].kv_heads, specs[0].head_dim, specs[0].window, source=0))
    groups = group_layers(specs)
    assert sorted(layer for group in groups for layer in group.layers) == [*range(len(specs) - 1)]
    assert all(specs[layer] == group.spec for group in groups for layer in group.layers)
    assert page_bytes_per_token(groups, 1) == max(group.bytes_per_token for group in groups)
