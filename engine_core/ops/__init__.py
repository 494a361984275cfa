"""The operations that layers need. `reference` has them all; `cpu` and `cuda` tune them."""
