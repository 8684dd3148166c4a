"""The ranks that read a job's data together."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

from torch import Tensor

Value = TypeVar("Value")


class Ranks(Protocol):
    """What reading data and writing checkpoints need of a process group."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather_object(self, value: Value) -> list[Value]: ...

    def send(self, x: Tensor, member: int) -> None: ...

    def recv(self, buffer: Tensor, member: int) -> Tensor: ...


class _Alone(Ranks):
    """A process that works by itself."""

    rank, size = 0, 1

    def all_gather_object(self, value: Value) -> list[Value]:
        return [value]

    def send(self, x: Tensor, member: int) -> None:
        raise AssertionError("there is no other rank")

    def recv(self, buffer: Tensor, member: int) -> Tensor:
        raise AssertionError("there is no other rank")


ALONE: Ranks = _Alone()
_current = ContextVar("ranks", default=ALONE)


@contextmanager
def reading_together(ranks: Ranks) -> Iterator[None]:
    """Within this, these ranks share the work of loading a dataset. All of them must load it."""
    previous = _current.set(ranks)
    try:
        yield
    finally:
        _current.reset(previous)


def agreeing_ranks(inputs: object) -> Ranks:
    """The ranks that read together if all of them have these inputs, and otherwise this process alone."""
    ranks = _current.get()
    return ranks if all(each == inputs for each in ranks.all_gather_object(inputs)) else ALONE
