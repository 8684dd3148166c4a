"""What every recipe needs around its loop: a folder, metrics, checkpoints, evaluation and a progress display."""
