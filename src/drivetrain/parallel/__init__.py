"""The mesh of ranks, and the axes that apply it to a model from outside."""
