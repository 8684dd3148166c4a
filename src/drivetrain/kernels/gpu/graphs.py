"""What keeps the host ahead of a GPU: CUDA graphs, and results that are read later."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from drivetrain.console import log
from drivetrain.errors import first_line

Step = Callable[[Tensor], Tensor]

_ROOM = 4 * 2**30  # bytes; far more than a decoding step takes


class Graphs:
    """A step's CUDA graph for each shape of its input. The step must be safe to run twice.

    All graphs of a process share one memory pool, so only one of these may be in use at a time.
    """

    failed = False
    """Once a capture has, this process tries no other: each would leak its pool."""
    _latest: ClassVar[dict[torch.device, torch.cuda.CUDAGraph]] = {}  # it keeps the pool alive

    def __init__(self) -> None:
        self._captured: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def run(self, step: Step, inputs: Tensor) -> Tensor:
        """The result is valid until the next call."""
        if not self.failed and inputs.shape not in self._captured:
            self._capture(step, inputs.clone())
        if self.failed:
            return step(inputs)
        graph, its_inputs, out = self._captured[inputs.shape]
        its_inputs.copy_(inputs)
        graph.replay()
        return out

    def _capture(self, step: Step, inputs: Tensor) -> None:
        """Unlike `torch.cuda.graph`, it keeps the allocator's cache, which the next training step would fill again."""
        graph, current, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), _side_stream(inputs.device)
        pool = self._latest[inputs.device].pool() if inputs.device in self._latest else None
        # This builds the kernels. It stays off the side stream, so that cuBLAS's workspace for that is in the pool:
        # torch frees it whenever a graph of that stream is dropped, while the others still write to it.
        expected = step(inputs)
        if torch.cuda.mem_get_info()[0] < _ROOM:  # the allocator cannot free its cache during a capture
            torch.cuda.empty_cache()
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side), _capturing(graph, pool):
                out = step(inputs)
            current.wait_stream(side)
            graph.replay()
            fault = None if out.allclose(expected, atol=0.1, equal_nan=True) else "its replay gave another result"
        except RuntimeError as error:
            fault = first_line(error)
        if fault:
            Graphs.failed = True
            log.warning(f"decoding runs without CUDA graphs, because capturing one failed: {fault}")
        else:
            self._captured[inputs.shape] = graph, inputs, out
            self._latest[inputs.device] = graph


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    with torch.inference_mode(False):  # it makes the generator's state for every later capture of this process
        # The checkpoint writer and NCCL's watchdog call CUDA from other threads meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


def read_later(x: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The function waits for that alone, and not for work that is queued after it."""
    if not x.is_cuda:  # another accelerator's is read at once
        now = x.cpu()
        return lambda: now
    copy, copied = x.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def read() -> Tensor:
        copied.synchronize()
        return copy

    return read


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
