"""Rows that are tokenised once, on all cores of all ranks, and kept in `data.cache`."""
