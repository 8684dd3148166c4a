"""A model on a mesh, with the same calls on one rank or many."""
