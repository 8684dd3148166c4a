"""Tokenised text in Megatron's files, and the samples that Megatron would draw from it."""
