"""The keys and values of the replies being decoded, one slot each."""

import math
import mmap

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.model.attention import Attend, has_varlen, varlen
from drivetrain.model.decoder import Decoder


def bytes_per_token(model: Decoder) -> int:
    shape = model.shape
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * model.dtype.itemsize


class KvCache:
    """The replies in progress always fill the first slots, so one attention call on a view serves them all."""

    def __init__(self, model: Decoder, slots: int, capacity: int) -> None:
        self.shape, self.slots, self.capacity = model.shape, slots, capacity
        size = (self.shape.layers, 2, slots, capacity, self.shape.kv_heads, self.shape.head_dim)
        # Zeros, because a masked value still meets a weight of zero, and so must not be NaN.
        if model.device.type == "cpu":  # these pages take memory only once they are written to
            pages = mmap.mmap(-1, math.prod(size) * model.dtype.itemsize, access=mmap.ACCESS_COPY)
            self.entries = torch.frombuffer(pages, dtype=model.dtype).view(size)
        else:
            self.entries = torch.zeros(size, dtype=model.dtype, device=model.device)
        self.varlen = has_varlen(self.shape, model.device, model.dtype)
        self._counting = torch.arange(slots + 1, dtype=torch.int32, device=model.device)

    def fill(self, slot: int, entries: Tensor) -> None:
        """`entries` is [layers, 2, tokens, kv_heads, head_dim]."""
        self.entries[:, :, slot, : entries.shape[2]] = entries

    def move(self, source: int, slot: int, length: int) -> None:
        self.fill(slot, self.entries[:, :, source, :length])

    def attention(self, positions: Tensor, longest: int) -> Attend:
        """For one new token in each of the first slots. `longest` is at least the largest position plus one."""
        count = len(positions)
        queries = self._counting[: count + 1]
        keys = queries * self.capacity
        rows, lengths = keys[:-1] + positions, (positions + 1).int()
        masks = (
            {} if self.varlen else {window: self._mask(positions, longest, window) for window in {*self.shape.windows}}
        )

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            window, stored = self.shape.windows[layer], self.entries[layer]
            all_k, all_v = stored.flatten(1, 2)
            all_k.index_copy_(0, rows, k)
            all_v.index_copy_(0, rows, v)
            if self.varlen:
                return varlen(q, all_k, all_v, (queries, keys), (1, self.capacity), window, lengths)
            # A group's heads act as several queries of one key-value head, which is then read once.
            k, v = stored[:, :count, :longest].transpose(2, 3)
            return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, masks[window]).flatten(1, 2)

        return attend

    def _mask(self, positions: Tensor, longest: int, window: int | None) -> Tensor:
        distance = positions[:, None, None, None] - torch.arange(longest, device=positions.device)
        hidden = (distance < 0) | (distance >= (window or longest))
        return torch.zeros_like(hidden, dtype=self.entries.dtype).masked_fill_(hidden, -torch.inf)
