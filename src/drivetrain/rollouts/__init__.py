"""Replies that a model samples to a task's prompts: the tools that it calls on the way, and their rewards."""
