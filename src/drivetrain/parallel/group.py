"""Collectives among some ranks, with their gradients. In a group of one they do nothing.

Only contiguous tensors reach a collective: gloo silently corrupts any other.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from drivetrain.parallel.comm_stats import comm_stats

Value = TypeVar("Value")

# torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def reduce_scatter(out: Tensor, x: Tensor, group: dist.ProcessGroup | None) -> None:
    """gloo's own sums all of a copy on every rank, which sends twice as much as trading the shares does."""
    if x.is_cuda:
        _reduce_scatter(out, x, group=group)
    else:
        dist.all_to_all_single(shares := torch.empty_like(x), x, group=group)
        torch.sum(shares.view(dist.get_world_size(group), *out.shape), 0, out=out)


@dataclass(frozen=True, eq=False)
class Group:
    members: tuple[int, ...] = (0,)  # their ranks in the world
    rank: int = 0  # this process's place among them
    handle: dist.ProcessGroup | None = None
    device_mesh: DeviceMesh | None = None  # the same ranks, as FSDP takes them
    background: bool = False  # it serves another thread, whose waiting holds up no step

    @property
    def size(self) -> int:
        return len(self.members)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, and with no gradient."""
        self.sum_each([tensor])
        return tensor

    def sum_each(self, tensors: Iterable[Tensor]) -> None:
        for wait in [self.start_sum(tensor) for tensor in (tensors if self.size > 1 else ())]:
            wait()

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Gives the function that waits for it."""
        assert tensor.is_contiguous()
        with self._meeting(tensor):
            work = dist.all_reduce(tensor, group=self.handle, async_op=True)

        def wait() -> None:
            with self._waiting():
                work.wait()

        return wait

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def collect(self, value: Value) -> list[Value]:
        """Every member's value."""
        values = [value] * self.size
        if self.size > 1:
            with self._waiting():
                dist.all_gather_object(values, value, self.handle)
        return values

    def agree(self, value: Value) -> Value:
        """The first member's value."""
        return self.collect(value)[0]

    def send(self, x: Tensor, member: int) -> None:
        with comm_stats.waiting((self.members[member],)):
            dist.send(x.contiguous(), self.members[member], self.handle)

    def receive(self, buffer: Tensor, member: int) -> Tensor:
        with comm_stats.waiting((self.members[member],)):
            dist.recv(buffer, self.members[member], self.handle)
        return buffer

    def gather(self, x: Tensor) -> Tensor:
        """Every member's rows, end to end. Each member's gradient is taken as a part of the whole."""
        return _Collective.apply(x, self._gather, self._scatter)

    def scatter(self, x: Tensor) -> Tensor:
        """This member's share of the rows of the sum."""
        return _Collective.apply(x, self._scatter, self._gather)

    def total(self, x: Tensor) -> Tensor:
        """The sum, for members that all go on to compute the same loss from it."""
        return _Collective.apply(x, lambda x: self.sum(x.clone()), lambda grad: grad)

    def exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends each member its number of rows, and returns the rows from each, end to end."""
        return _Collective.apply(
            x, lambda x: self._exchange(x, sent, received), lambda g: self._exchange(g, received, sent)
        )

    def _gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) * self.size, *x.shape[1:])
        with self._meeting(x):
            _all_gather(out, x, self.handle)
        return out

    def _scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        with self._meeting(x):
            reduce_scatter(out, x, self.handle)
        return out

    def _exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = x.new_empty(sum(received), *x.shape[1:])
        with self._meeting(x):
            dist.all_to_all_single(out, x, received, sent, self.handle)
        return out

    def _meeting(self, given: Tensor) -> AbstractContextManager[None]:
        comm_stats.note(self.members, given)
        return self._waiting()

    def _waiting(self) -> AbstractContextManager[None]:
        return nullcontext() if self.background else comm_stats.waiting(self.members)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Any) -> Tensor:
        ctx.reverse = backward
        return forward(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.reverse(grad.contiguous()), None, None
