"""The commands other than the recipes: one module each."""
