"""Readers of the files and row formats that users have."""
