"""The set of fast kernels in use. It is empty outside `using`, so by default every operation runs its reference."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

_enabled: Collection[str] = ()  # not a context variable: on a GPU, autograd runs in a thread of its own


def enabled(kernel: str) -> bool:
    """Whether to use this kernel. None is used while `torch.compile` traces, as it generates its own."""
    return not torch.compiler.is_compiling() and kernel in _enabled


@contextmanager
def using(kernels: Collection[str]) -> Iterator[None]:
    """Enables these kernels, and no others, for a while."""
    global _enabled
    before, _enabled = _enabled, kernels
    try:
        yield
    finally:
        _enabled = before
