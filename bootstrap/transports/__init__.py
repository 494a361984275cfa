"""Ways to copy pages out of a peer's pool. They only move bytes."""
