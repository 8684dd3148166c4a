"""Continuous batching: a scheduler, a KV cache and a sampler."""
