"""What the scheduler needs from a KV cache. Each attention kernel has a cache laid out for it."""

from typing import Protocol

import numpy as np
from torch import Tensor

from drivetrain.generation.prefill import Paused, Prefilled


class KvCache(Protocol):
    """The replies in progress, in a list, each with its keys and values and its latest token."""

    slots: int
    """The most replies that it holds."""
    ahead: int
    """The steps that may be queued behind the one whose tokens the host is waiting for."""

    def has_room(self, prompt: Prefilled, limit: int) -> bool:
        """Whether a reply of up to that many tokens fits, given a free slot."""

    def add(self, prompt: Prefilled, limit: int) -> None:
        """Starts a reply at the end of the list."""

    def take(self, index: int, length: int) -> Paused:
        """A copy of what a reply has left of its first `length` tokens, those of its prompt included."""

    def remove(self, index: int) -> None:
        """Ends a reply. The last one takes its place."""

    def step(self, draws: np.ndarray) -> Tensor:
        """Decodes one step, and returns [2, replies]: each next token and its log-probability, valid until the next."""
