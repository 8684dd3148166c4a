"""Hugging Face folders and checkpoints of any kind, to and from canonical tensor names, one tensor at a time."""
