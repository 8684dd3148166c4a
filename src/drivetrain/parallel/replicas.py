"""The gradient all_reduce over data-parallel replicas, overlapped with the last backward pass as in DDP."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from drivetrain.parallel.group import Group


@dataclass
class _Weight:
    """A parameter whose gradient is to be all-reduced."""

    name: str
    master: Tensor
    group: Group
    passes: int = 0  # backward passes that have yet to reach it


class OverlappedGradReducer:
    """Starts each gradient's all_reduce once the last microbatch's backward pass has reached it.

    They start in a fixed order, the reverse of the model's, so replicas agree on it whatever autograd does.
    """

    def __init__(self) -> None:
        self._weights: list[_Weight] = []
        self._waiting = deque[_Weight]()
        self._started: list[tuple[_Weight, Callable[[], None]]] = []

    def watch(self, name: str, parameter: Tensor, master: Tensor, group: Group) -> None:
        """Registers a parameter.

        Call in the model's order, and after any hook that moves the parameter's gradient to the master.
        """
        self._weights.append(weight := _Weight(name, master, group))
        parameter.register_post_accumulate_grad_hook(partial(self._reached, weight))

    def expect(self, passes: int) -> None:
        """Prepares for that many backward passes. Gradients already reduced stay on one replica, to count once."""
        for weight in self._finished():
            weight.master.grad = None if weight.group.rank else weight.master.grad
        self._waiting = deque(reversed(self._weights))
        for weight in self._weights:
            weight.passes = passes

    def finish(self) -> set[str]:
        """Waits for the all_reduces that have started, and returns their parameters' names."""
        return {weight.name for weight in self._finished()}

    def _reached(self, weight: _Weight, parameter: Tensor) -> None:
        weight.passes -= 1
        while self._waiting and not self._waiting[0].passes:
            ready = self._waiting.popleft()
            assert ready.master.grad is not None
            self._started.append((ready, ready.group.all_reduce_async(ready.master.grad)))

    def _finished(self) -> list[_Weight]:
        started, self._started = self._started, []
        self._waiting.clear()
        for _, wait in started:
            wait()
        return [weight for weight, _ in started]
