"""Communication statistics: this rank's compute and wait times, and a trace of its collectives.

Collecting them never synchronizes the host with the device.
"""

import math
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from drivetrain.kernels.devices import has_streams

Trace = list[tuple[Hashable, float | None]]
"""A rank's collectives in order: the ranks that took part, and the norm of this rank's input, if it had one."""

_ROUNDING = 1e-2  # a GPU's backward pass adds in no fixed order


class _Stopwatch:
    """Accumulates elapsed time. A GPU runs behind the host, so its time is taken with events."""

    def __init__(self) -> None:
        self._seconds, self._events = 0.0, list[Any]()

    @contextmanager
    def running(self, device: torch.device | None) -> Iterator[None]:
        queue = device if device and has_streams(device) else None
        start: Any = _event(queue) if queue else time.perf_counter()
        yield
        if queue:
            self._events.append((start, _event(queue)))
        else:
            self._seconds += time.perf_counter() - start

    def take(self) -> float:
        """The seconds since the last call."""
        for _, end in self._events[-1:]:
            end.synchronize()
        seconds = self._seconds + sum(start.elapsed_time(end) for start, end in self._events) / 1000
        self._seconds, self._events = 0.0, []
        return seconds


class CommStats:
    """This process's work, compute time and wait time, for straggler detection and the hang watchdog."""

    def __init__(self) -> None:
        self.measured = False
        """Only a run takes the measurements, which would otherwise pile up."""
        self.work = 0.0
        """Multiply-adds in this rank's forward passes."""
        self.peers: tuple[int, ...] = ()
        """The ranks that this one is waiting for."""
        self._device: torch.device | None = None  # that of the passes that are running
        self._passes, self._stalls, self._waits = _Stopwatch(), _Stopwatch(), _Stopwatch()
        self._given: list[tuple[Hashable, Tensor | None]] | None = None

    @contextmanager
    def passes(self, device: torch.device) -> Iterator[None]:
        """Times forward and backward passes, whose amount of work is known. Nested uses count once."""
        if self._device or not self.measured:
            yield
            return
        self._device = device
        try:
            with self._passes.running(device):
                yield
        finally:
            self._device = None

    @contextmanager
    def waiting(self, peers: tuple[int, ...]) -> Iterator[None]:
        """Times a wait for these ranks. Nested uses count once."""
        if self.peers:
            yield
            return
        self.peers, watch = peers, self._stalls if self._device else self._waits
        try:
            with watch.running(self._device):
                yield
        finally:
            self.peers = ()

    def take(self) -> tuple[float, float, float]:
        """Since the last call: the work, the seconds that it took, and the seconds of waiting for other ranks."""
        work, self.work, stalled = self.work, 0.0, self._stalls.take()
        return work, self._passes.take() - stalled, stalled + self._waits.take()

    def note(self, parties: Hashable, given: Tensor | None) -> None:
        """Adds a collective to the trace, if one is being taken. Call it before the collective."""
        if self._given is not None and self._device:
            counts = given is not None and given.is_floating_point()
            self._given.append((parties, torch.linalg.vector_norm(given.detach()) if counts else None))  # type: ignore[union-attr]

    @contextmanager
    def tracing(self, enabled: bool) -> Iterator[list[tuple[Hashable, Tensor | None]]]:
        """Collects the norm of this rank's input to each collective. They stay on the device until they are needed."""
        trace: list[tuple[Hashable, Tensor | None]] = []
        self._given = trace if enabled else None
        try:
            yield trace
        finally:
            self._given = None


comm_stats = CommStats()


def read_trace(given: list[tuple[Hashable, Tensor | None]]) -> Trace:
    """Copies a trace's norms to the host."""
    return [(parties, None if norm is None else norm.item()) for parties, norm in given]


def first_to_differ(traces: list[tuple[Trace, Trace]]) -> list[int]:
    """The ranks at which two runs of one step first diverged, given each rank's two traces.

    A wrong value soon reaches every rank, but only its source sends a different input before it has received one.
    """
    if any([parties for parties, _ in one] != [parties for parties, _ in other] for one, other in traces):
        return []
    exchanges = [list(_numbered(*pair)) for pair in traces]
    spoilt = {exchange for own in exchanges for exchange, differs in own if differs}
    firsts = (next((differs for exchange, differs in own if exchange in spoilt), False) for own in exchanges)
    return [rank for rank, differs in enumerate(firsts) if differs]


def _alike(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING) or not (math.isfinite(one) or math.isfinite(other))


def _numbered(one: Trace, other: Trace) -> Iterator[tuple[Hashable, bool]]:
    """Each collective's id, which is the same on all its ranks, and whether this rank's two inputs differed."""
    seen = Counter[Hashable]()
    for (parties, first), (_, second) in zip(one, other, strict=True):
        seen[parties] += 1
        yield (parties, seen[parties]), not _alike(first or 0, second or 0)


def _event(device: torch.device) -> Any:
    event = getattr(torch, device.type).Event(enable_timing=True)
    event.record()
    return event
