"""Pretraining on text or Megatron's corpora."""
