"""Scores for sampled replies, and the examples that follow from them."""
