"""Hugging Face folders and checkpoints, to and from canonical tensor names, one tensor at a time."""
