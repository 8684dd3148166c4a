"""What watches over launched ranks: their status, hangs, signals and restarts."""
