"""Turns other trainers' launch scripts and configs into ours. Nothing that it reads is run."""
