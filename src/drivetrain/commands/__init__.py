"""The commands that train nothing: one module each."""
