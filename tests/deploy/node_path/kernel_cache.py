"""Ray unpacks a job's code in a new folder on each node. This spares them all a compilation."""

from pathlib import Path

from numba.core.caching import InTreeCacheLocator


class CheckoutLocator(InTreeCacheLocator):
    def get_cache_path(self):
        *_, package = super().get_cache_path().rpartition("/engine_core/")
        return str(Path(__file__).parents[3] / "engine_core" / package)
