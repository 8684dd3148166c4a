"""What this process is doing, for the watchdog to report and the clock to account for."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

SAVING_THREAD = "saving"
IDLE = "waiting for work"
"""The phase of a role's ranks between calls, which is no fault."""
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""Without it, asking whether there is a GPU wakes CUDA, and no fork of this process can use that."""


@dataclass
class Activity:
    """The state of this process: its step, its phase, the time spent, and any request to stop."""

    command: bool = False  # this process is the `drivetrain` command, and no program of the user's
    ranks_on_host: int = 1  # of this job, which share the host's memory
    memory_file: str | None = None  # which its launcher keeps for its in-memory checkpoint
    step: int = 0
    phase: str = ""
    calls: int = 0  # how often a phase or a pause has begun
    foreign: bool = False  # the user's code is running, whose moving about is no sign of progress
    depth: int = 0  # of phases within phases
    spent: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # seconds, by outermost phase
    began: float = field(default_factory=time.time)  # when the command did, by the wall clock
    restarts: int = 0  # how many there have been since
    stop: int = 0  # the signal that has asked the run to stop
    stoppable: bool = False  # it will do so by itself, with its state saved
    stepped: Callable[[], None] = field(default=lambda: None)  # tells a launcher at once that a step has begun


current = Activity()


@contextmanager
def phase(name: str, foreign: bool = False) -> Iterator[None]:
    before, began = (current.phase, current.foreign, current.depth), time.perf_counter()
    current.phase, current.foreign, current.depth, current.calls = name, foreign, current.depth + 1, current.calls + 1
    try:
        with _sharing_the_interpreter() if foreign else nullcontext():
            yield
    finally:
        current.phase, current.foreign, current.depth = before
        if not current.depth:
            current.spent[name] += time.perf_counter() - began


def pause(seconds: float) -> None:
    """A sleep in a loop that has a deadline, and a message, of its own. The watchdog takes it for progress."""
    current.calls += 1
    time.sleep(seconds)


def written_off(name: str) -> Callable[[], None]:
    """A function that counts all the time from now until its call under this name."""
    spent, began = current.spent.copy(), time.perf_counter()

    def write_off() -> None:
        current.spent = spent
        spent[name] += time.perf_counter() - began

    return write_off


@contextmanager
def _sharing_the_interpreter() -> Iterator[None]:
    """A regular expression that backtracks lets no other thread run, not even the watchdog's. It does heed signals."""
    if threading.current_thread() is not threading.main_thread() or any(signal.getitimer(signal.ITIMER_VIRTUAL)):
        yield
        return
    # The handler stays, in case a last signal is still on its way.
    signal.signal(signal.SIGVTALRM, lambda number, frame: time.sleep(0.001))
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2, 0.2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
