"""What each layer keeps in the KV cache. The pool, the backends and the planner read these."""

from dataclasses import dataclass

KV_VALUE_BYTES = 2


@dataclass(frozen=True)
class CacheSpec:
    """An attention layer, full or windowed, caches a key and a value for each token and head."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # A query sees this many tokens, or all of them if it is None.

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * KV_VALUE_BYTES
