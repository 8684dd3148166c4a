"""Measures of how good a translation is."""
