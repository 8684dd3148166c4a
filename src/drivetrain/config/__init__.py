"""Frozen config sections, TOML files and dotted overrides."""
