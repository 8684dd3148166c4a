"""Starts the same job in this process, in local processes, under torchrun or on Ray."""
