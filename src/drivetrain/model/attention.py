"""Causal attention over a packed batch: each segment sees its ancestors and itself."""

from bisect import bisect_right
from functools import partial
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.data.packing import PackingLayout, to_device
from drivetrain.kernels.attention import QUERY_TILE, Segments, attention
from drivetrain.kernels.elementwise import Gather
from drivetrain.model.spec import ModelSpec


class AttentionFn(Protocol):
    """Attention under one batch's mask. It is made once per batch, and called by every layer."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q and the result are [tokens, heads, head_dim]; k and v are [tokens, kv_heads, head_dim]."""


class PackedAttention:
    """Varlen attention over a packed batch with shared prefixes.

    It gathers each segment's keys into one run, so that its mask is plain causal, aligned at the bottom right.
    """

    def __init__(self, layout: PackingLayout, spec: ModelSpec, device: torch.device) -> None:
        visible = layout.visible()
        queries, keys = [len(segment.tokens) for segment in layout.segments], [len(rows) for rows in visible]
        self.windows, self.segments = spec.sliding_windows, Segments(queries, keys, device)
        self.gather = Gather(to_device(np.concatenate(visible), device), sum(queries)) if keys != queries else None
        self.bidirectional: list[tuple[range, range]] = []
        """The queries and the gathered keys of each image whose tokens see each other."""
        for placed in layout.images if spec.vision and spec.vision.bidirectional else ():
            segment = bisect_right(layout.offsets, placed.span.start) - 1
            start, after = sum(keys[:segment]), layout.offsets[segment + 1] - placed.span.stop
            self.bidirectional.append((placed.span, range(start, start + keys[segment] - after)))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v, self.windows[layer])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention within a window, with any soft cap on its scores and any sinks, one for each head."""
        if self.gather:
            k, v = self.gather(k), self.gather(v)
        explicit = partial(_explicit, window=window, cap=cap, sinks=sinks)
        if cap or sinks is not None:  # no kernel of ours has these
            each = zip(q.split(self.segments.queries), *(x.split(self.segments.keys) for x in (k, v)), strict=True)
            out = torch.cat([explicit(own, keys, values, causal=True) for own, keys, values in each])
        else:
            out = attention(q, k, v, self.segments, window)
        if not self.bidirectional:
            return out
        parts, done = [], 0
        for own, seen in self.bidirectional:
            keys = slice(seen.start, seen.stop)
            parts += [out[done : own.start], explicit(q[own.start : own.stop], k[keys], v[keys], causal=False)]
            done = own.stop
        return torch.cat([*parts, out[done:]])


def _explicit(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attention from its scores, for queries that are the last of the keys' tokens. It takes a tile at a time."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    positions, end, tiles = torch.arange(k.shape[1], device=q.device), k.shape[1] - len(q), []
    for tile in q.split(QUERY_TILE):
        own, end = positions[end : end + len(tile), None], end + len(tile)
        seen = slice(max(0, end - len(tile) + 1 - window) if window else 0, end if causal else None)
        scores = tile.transpose(0, 1) @ k[:, seen].mT * q.shape[2] ** -0.5  # [heads, queries, keys]
        if cap:
            scores = (scores / cap).tanh() * cap
        if causal:
            scores = scores.masked_fill(positions[seen] > own, -torch.inf)
        if window:
            scores = scores.masked_fill(positions[seen] <= own - window, -torch.inf)
        if sinks is None:
            weights = F.softmax(scores, -1, dtype=torch.float32)
        else:
            scores = torch.cat([scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(-1, len(tile), 1)], -1)
            weights = F.softmax(scores, -1, dtype=torch.float32)[..., :-1]
        tiles.append((weights.to(q.dtype) @ v[:, seen]).transpose(0, 1))
    return torch.cat(tiles)
