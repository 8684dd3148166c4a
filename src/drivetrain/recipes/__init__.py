"""The ways of training: a folder for each, with all that only it needs."""
