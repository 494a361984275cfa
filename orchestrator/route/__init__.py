"""`twinpool route`: the router alone, before workers that already run."""
