"""Scores for sampled replies."""
