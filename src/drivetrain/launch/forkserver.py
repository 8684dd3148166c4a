"""Imported only by the fork server, so that it outlives a SIGTERM to the whole job. Its ranks would seem dead."""

import gc
import signal

import drivetrain.launch.supervision.signals  # noqa: F401  (which gives its forks the usual handler back)

signal.signal(signal.SIGTERM, lambda number, frame: None)
gc.freeze()  # or each rank's collector would go through all that is imported, and so copy its pages
