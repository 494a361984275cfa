"""Scales down the keys or values of any layer that could outgrow a CPU pool's fp16.

A layer's input is normalized, so no prompt makes its KV much larger than noise does: at most
sqrt(hidden size) standard deviations. One pass over noise therefore finds the layers at risk. The
factors are powers of two, which round nothing, and most models need none.
"""

from collections.abc import Callable

from engine_core.distributed.process_groups import ProcessGroups
from engine_core.kv_cache.kv_pool import KvPool

PROBE_ROWS = 4
LARGEST_PROBED = 1024.0  # This leaves a factor of 64 to fp16's limit.
# These are far apart, so that ranks which round differently still choose the same one.
SCALES = (1.0, 2.0**-8, 2.0**-16)


def fit_kv_scales(
    pool: KvPool, process_groups: ProcessGroups, probe: Callable[[int], None]
) -> None:
    """`probe` stores the KV of that many rows, with each group's in the page of its own number."""
    layers = [layer for group in pool.groups for layer in group.layers]
    for layer in layers:
        pool.scales(layer).fill_(SCALES[-1])
    probe(PROBE_ROWS)
    for layer in layers:
        for kind, cache in enumerate(pool.keys_and_values(layer)):
            peak = float(cache[pool.group_of[layer], :PROBE_ROWS].abs().max()) / SCALES[-1]
            own = sum(peak * scale > LARGEST_PROBED for scale in SCALES[:-1])
            pool.scales(layer)[kind] = SCALES[max(process_groups.compare(f"kv{layer}.{kind}", own))]
