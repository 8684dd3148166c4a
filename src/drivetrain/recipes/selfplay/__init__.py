"""Translation self-play, with its tree search and metrics."""
