"""The gradient all_reduce over data-parallel replicas, overlapped with the last backward pass as in DDP."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from torch import Tensor

from drivetrain.parallel.buckets import assign_buckets
from drivetrain.parallel.group import Group


@dataclass
class _Weight:
    """A parameter whose gradient is to be all-reduced."""

    name: str
    master: Tensor
    group: Group
    passes: int = 0  # backward passes that have yet to reach it

    @property
    def grad(self) -> Tensor:
        assert self.master.grad is not None
        return self.master.grad


class OverlappedGradReducer:
    """Starts each bucket's all_reduce once the last microbatch's backward pass has reached all of its gradients.

    They start in a fixed order, the reverse of the model's, so replicas agree on it whatever autograd does.
    """

    def __init__(self) -> None:
        self._weights: list[_Weight] = []
        self._waiting = deque[list[_Weight]]()
        self._started: list[tuple[list[_Weight], Callable[[], None]]] = []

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
        self._waiting = deque(self._buckets)
        for weight in self._weights:
            weight.passes = passes

    def finish(self) -> set[str]:
        """Waits for the all_reduces that have started, and returns their parameters' names."""
        return {weight.name for weight in self._finished()}

    @cached_property
    def _buckets(self) -> list[list[_Weight]]:
        weights = self._weights[::-1]
        sizes = ((weight.group.ranks, 4 * weight.master.numel()) for weight in weights)  # gradients are fp32
        return [[weights[index] for index in members] for members in assign_buckets(sizes)]

    def _reached(self, weight: _Weight, parameter: Tensor) -> None:
        weight.passes -= 1
        while self._waiting and not any(each.passes for each in reversed(self._waiting[0])):
            bucket = self._waiting.popleft()
            sums, wait = bucket[0].group.all_reduce_async([each.grad for each in bucket])
            for each, grad in zip(bucket, sums, strict=True):
                each.master.grad = grad  # which frees the one that was copied
            self._started.append((bucket, wait))

    def _finished(self) -> list[_Weight]:
        started, self._started = self._started, []
        self._waiting.clear()
        for _, wait in started:
            wait()
        return [weight for bucket, _ in started for weight in bucket]
