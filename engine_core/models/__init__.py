"""Each model family is one short file over the shared layers."""
