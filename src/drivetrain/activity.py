"""What this process is doing, for the watchdog to report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Activity:
    step: int = 0
    phase: str = "set-up"
    calls: int = 0  # how often a phase has begun
    foreign: bool = False  # the user's code is running, whose moving about is no sign of progress


current = Activity()


@contextmanager
def phase(name: str, foreign: bool = False) -> Iterator[None]:
    before = current.phase, current.foreign
    current.phase, current.foreign, current.calls = name, foreign, current.calls + 1
    try:
        yield
    finally:
        current.phase, current.foreign = before
