"""What the scheduler needs from a KV cache. Each attention kernel has a cache laid out for it."""

from typing import Protocol

from torch import Tensor

from drivetrain.generation.flash_cache import FlashCache
from drivetrain.generation.prefill import Prefilled
from drivetrain.generation.shared_cache import SharedCache
from drivetrain.generation.view import View
from drivetrain.model.attention import has_varlen


class KvCache(Protocol):
    """The replies in progress always fill the first slots, so one attention call on a view serves them all."""

    slots: int

    def add(self, prompt: Prefilled) -> None:
        """Starts a reply in the first free slot."""

    def remove(self, slot: int) -> None:
        """Ends a reply. The last one takes its slot."""

    def advance(self, tokens: list[int]) -> Tensor:
        """The hidden states after one more token in each slot."""


def make_cache(model: View, slots: int, prompt_tokens: int, reply_tokens: int, common: int = 0) -> KvCache:
    """All prompts start with the same `common` tokens."""
    if has_varlen(model.shape, model.device, model.dtype):
        return FlashCache(model, slots, prompt_tokens + reply_tokens)
    return SharedCache(model, slots, prompt_tokens, reply_tokens, common)
