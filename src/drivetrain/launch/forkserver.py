"""Prepares the fork server, which alone imports this, for its ranks."""

import gc
import signal

import drivetrain.launch.supervision.signals  # noqa: F401  (which gives its forks the usual handler back)

# It must outlive a SIGTERM to the whole job, or its ranks would seem dead.
signal.signal(signal.SIGTERM, lambda number, frame: None)
gc.freeze()  # or each rank's collector would go through all that is imported, and so copy its pages
