"""Reads a shell script for the commands that it would start, without starting any."""
