"""The KV cache is a pool of pages, with their keys and the tables that list them."""
