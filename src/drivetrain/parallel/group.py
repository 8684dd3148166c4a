"""Collectives among some ranks, with their gradients. In a group of one they do nothing.

Only contiguous tensors reach a collective: gloo silently corrupts any other.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from drivetrain.parallel.buckets import assign_buckets, flatten
from drivetrain.parallel.comm_stats import comm_stats

Value = TypeVar("Value")

_SMALL_OBJECT = 2**16  # bytes
_BUCKETS_IN_FLIGHT = 4

# torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def reduce_scatter(out: Tensor, x: Tensor, group: dist.ProcessGroup | None) -> None:
    """A reduce_scatter into `out`. On gloo it is an all_to_all and a sum, which sends half as much as gloo's own."""
    if not x.is_cpu:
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
    subgroups: tuple["Group", ...] = ()  # those that this process is in, when the group is cut into equal parts

    @property
    def size(self) -> int:
        return len(self.ranks)

    def subgroup(self, size: int) -> "Group":
        """This process's subgroup of that size, which may be the group itself."""
        return next(group for group in (self, *self.subgroups) if group.size == size)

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

    def host_max(self, values: np.ndarray) -> np.ndarray:
        """The elementwise maximum of the members' arrays. It waits for no device."""
        largest = values.astype(np.float64, order="C")
        if self.size > 1:
            with self._waiting():
                dist.all_reduce(torch.from_numpy(largest), dist.ReduceOp.MAX, self.process_group)
        return largest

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
        """The first member's value. It waits for all members.

        An all_gather pads every member's part to the largest, so for a large value only its size is gathered.
        """
        if self.size == 1:
            return value
        own = pickle.dumps(value)
        first = self.all_gather_object(own if len(own) <= _SMALL_OBJECT else len(own))[0]
        if isinstance(first, bytes):
            return pickle.loads(first)
        content = bytearray(own if self.rank == 0 else first)
        with self._waiting():
            dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), self.ranks[0], self.process_group)
        return pickle.loads(content)

    def send(self, x: Tensor, member: int) -> None:
        self._message(dist.isend, x.contiguous(), self.ranks[member])

    def recv(self, buffer: Tensor, member: int) -> Tensor:
        self._message(dist.irecv, buffer, self.ranks[member])
        return buffer

    def connect_pairs(self, device: torch.device) -> None:
        """Has NCCL allocate now what it needs for each pair of members, as it otherwise does at their first message."""
        if self.size > 1:
            self._all_to_all(torch.ones(self.size, device=device), [1] * self.size, [1] * self.size)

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

    def all_to_all_async(self, x: Tensor, sent: list[int], received: list[int]) -> "AsyncAllToAll":
        """Starts an `all_to_all`. In the backward pass, the gradients set out from its `wait`, and arrive here."""
        transfer = _Transfer(self, sent, received)
        return AsyncAllToAll(_Start.apply(x, transfer), transfer)

    def _message(self, call: Callable[..., Any], x: Tensor, peer: int) -> None:
        """A send or receive, as a batch of one. For any other, NCCL would make the pair a communicator of its own."""
        with comm_stats.waiting((peer,)):
            for work in dist.batch_isend_irecv([dist.P2POp(call, x, peer, self.process_group)]):
                work.wait()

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


class _Transfer:
    """An all_to_all in the background, and later its reverse. It holds tensors only while they travel.

    With NCCL it runs on the group's own stream, after the work that was queued before `start`. Only the work that is
    queued after `wait` waits for it, and the host never does.
    """

    def __init__(self, group: Group, sent: list[int], received: list[int]) -> None:
        self.group, self.sent, self.received = group, sent, received
        self._travelling: tuple[dist.Work, Tensor, Tensor] | None = None

    def start(self, x: Tensor, reverse: bool = False) -> Tensor:
        """Returns an empty tensor, which stands for the transfer in the autograd graph."""
        sent, received = (self.received, self.sent) if reverse else (self.sent, self.received)
        x, out = x.detach().contiguous(), x.new_empty(sum(received), *x.shape[1:])
        with self.group._recorded(x):
            work = dist.all_to_all_single(out, x, received, sent, self.group.process_group, async_op=True)
        self._travelling = work, x, out
        return x.new_empty(0)

    def wait(self) -> Tensor:
        assert self._travelling
        work, _, out = self._travelling
        with self.group._waiting():
            work.wait()
        self._travelling = None
        return out


class AsyncAllToAll(NamedTuple):
    """An all_to_all that has started. It is a tuple, so that FSDP finds its tensor among a unit's arguments."""

    link: Tensor
    transfer: _Transfer

    def wait(self) -> Tensor:
        """What this rank has received. Call it once."""
        return _Wait.apply(self.link, self.transfer)


class _Start(torch.autograd.Function):
    """Starts a transfer. Its backward waits for the gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.start(x)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Wait(torch.autograd.Function):
    """Waits for a transfer. Its backward starts sending the gradients back."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.start(grad, reverse=True), None
