"""Collectives among some ranks, with their gradients. In a group of one they do nothing.

Only contiguous tensors reach a collective: gloo silently corrupts any other.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from drivetrain.parallel.buckets import assign_buckets, flatten
from drivetrain.parallel.comm_stats import comm_stats

Value = TypeVar("Value")

_BUCKETS_IN_FLIGHT = 4

# torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def reduce_scatter(out: Tensor, x: Tensor, group: dist.ProcessGroup | None) -> None:
    """A reduce_scatter into `out`. On gloo it is an all_to_all and a sum, which sends half as much as gloo's own."""
    if x.is_cuda:
        _reduce_scatter(out, x, group=group)
    else:
        dist.all_to_all_single(shares := torch.empty_like(x), x, group=group)
        torch.sum(shares.view(dist.get_world_size(group), *out.shape), 0, out=out)


@dataclass(frozen=True, eq=False)
class Group:
    """A process group and its collectives. The default is a group of one, which needs no torch.distributed."""

    ranks: tuple[int, ...] = (0,)  # their ranks in the world
    rank: int = 0  # this process's place among them
    process_group: dist.ProcessGroup | None = None
    device_mesh: DeviceMesh | None = None  # the same ranks, as FSDP takes them
    background: bool = False  # it serves another thread, whose waiting holds up no step

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over the group, in place and with no gradient."""
        if self.size > 1:
            _, wait = self.all_reduce_async([tensor])
            wait()
        return tensor

    def all_reduce_each(self, tensors: Iterable[Tensor]) -> None:
        """Sums each tensor in place. Small ones go in buckets, of which only a few take memory at a time."""
        given = list(tensors) if self.size > 1 else []
        started = deque[tuple[list[Tensor], list[Tensor], Callable[[], None]]]()

        def finish_oldest() -> None:
            bucket, sums, wait = started.popleft()
            wait()
            if len(bucket) > 1:
                torch._foreach_copy_(bucket, sums)

        for members in assign_buckets(((tensor.device, tensor.dtype), tensor.nbytes) for tensor in given):
            if len(started) == _BUCKETS_IN_FLIGHT:
                finish_oldest()
            bucket = [given[index] for index in members]
            started.append((bucket, *self.all_reduce_async(bucket)))
        while started:
            finish_oldest()

    def all_reduce_async(self, bucket: list[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Starts one all_reduce of all these tensors. Returns their sums to be, and the function that waits for them.

        A single tensor is summed in place.
        """
        for tensor in bucket:  # the norm of them all would hide a change in a small one
            comm_stats.note(self.ranks, tensor)
        flat, sums = flatten(bucket)
        assert flat.is_contiguous()
        with self._waiting():
            work = dist.all_reduce(flat, group=self.process_group, async_op=True)

        def wait() -> None:
            with self._waiting():
                work.wait()

        return sums, wait

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def all_gather_object(self, value: Value) -> list[Value]:
        """Every member's value."""
        values = [value] * self.size
        if self.size > 1:
            with self._waiting():
                dist.all_gather_object(values, value, self.process_group)
        return values

    def broadcast_object(self, value: Value) -> Value:
        """The first member's value."""
        return self.all_gather_object(value)[0]

    def send(self, x: Tensor, member: int) -> None:
        with comm_stats.waiting((self.ranks[member],)):
            dist.send(x.contiguous(), self.ranks[member], self.process_group)

    def recv(self, buffer: Tensor, member: int) -> Tensor:
        with comm_stats.waiting((self.ranks[member],)):
            dist.recv(buffer, self.ranks[member], self.process_group)
        return buffer

    def all_gather(self, x: Tensor) -> Tensor:
        """An all_gather along the first dimension. Its backward is a reduce_scatter."""
        return _Collective.apply(x, self._all_gather, self._reduce_scatter)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """A reduce_scatter along the first dimension. Its backward is an all_gather."""
        return _Collective.apply(x, self._reduce_scatter, self._all_gather)

    def all_reduce_forward(self, x: Tensor) -> Tensor:
        """An all_reduce whose backward is the identity, for ranks that all compute the same loss from the sum."""
        return _Collective.apply(x, lambda x: self.all_reduce(x.clone()), lambda grad: grad)

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """A differentiable all_to_all along the first dimension. `sent` and `received` are the split sizes, by rank."""
        backward = partial(self._all_to_all, sent=received, received=sent)
        return _Collective.apply(x, partial(self._all_to_all, sent=sent, received=received), backward)

    def _all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) * self.size, *x.shape[1:])
        with self._recorded(x):
            _all_gather(out, x, self.process_group)
        return out

    def _reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        with self._recorded(x):
            reduce_scatter(out, x, self.process_group)
        return out

    def _all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = x.new_empty(sum(received), *x.shape[1:])
        with self._recorded(x):
            dist.all_to_all_single(out, x, received, sent, self.process_group)
        return out

    def _recorded(self, given: Tensor) -> AbstractContextManager[None]:
        comm_stats.note(self.ranks, given)
        return self._waiting()

    def _waiting(self) -> AbstractContextManager[None]:
        return nullcontext() if self.background else comm_stats.waiting(self.ranks)


class _Collective(torch.autograd.Function):
    """A collective with another as its backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Any) -> Tensor:
        ctx.reverse = backward
        return forward(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.reverse(grad.contiguous()), None, None
