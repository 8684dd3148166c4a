"""The token mixers: the part of a layer through which tokens see each other."""
