"""Megatron's checkpoints, read without Megatron."""
