"""Runs a batch: the decoder, its weights, the KV pool and the sampler."""
