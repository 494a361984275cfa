"""Keeps Python's collector from stalling a rank's streams."""

import gc

# A step makes and frees several objects for each stream, which must not set the collector off.
YOUNG_OBJECTS = 4_000


def freeze_heap() -> None:
    """Exempts all existing objects from collection. Call this once the model has loaded."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
