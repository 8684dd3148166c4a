"""Causal attention over a packed batch: each segment sees its ancestors and itself."""

from bisect import bisect_right
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.packing import PackingLayout, to_device
from drivetrain.kernels.attention import Segments, attention, explicit_attention
from drivetrain.kernels.elementwise import Gather
from drivetrain.model.dropout import dropped, feature_seeds
from drivetrain.model.spec import ModelSpec


class AttentionExtras(NamedTuple):
    """What a layer of our decoder adds to its queries, keys and values."""

    heads: range  # which of the model's query heads these are
    sinks: Tensor | None = None  # one for each of them
    latent: Tensor | None = None  # [tokens, 1, width]: what a cache keeps in place of the keys and values


NO_EXTRAS = AttentionExtras(range(0))


class AttentionFn(Protocol):
    """Attention under one batch's mask. It is made once per batch, and called by every layer."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, extras: AttentionExtras = NO_EXTRAS) -> Tensor:
        """q and the result are [tokens, heads, head_dim]; k and v are [tokens, kv_heads, head_dim]."""


class PackedAttention:
    """Varlen attention over a packed batch with shared prefixes.

    It gathers each segment's keys into one run, so that its mask is plain causal, aligned at the bottom right.
    """

    def __init__(
        self, layout: PackingLayout, spec: ModelSpec, device: torch.device, dropout_seeds: np.ndarray | None = None
    ) -> None:
        """With a seed for each of the batch's tokens, it applies the model's attention dropout."""
        self.dropout = spec.attention_dropout
        self.dropout_seeds = to_device(dropout_seeds, device) if self.dropout and dropout_seeds is not None else None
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

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, extras: AttentionExtras = NO_EXTRAS) -> Tensor:
        if self.dropout_seeds is None:
            return self.attend(q, k, v, self.windows[layer], sinks=extras.sinks)
        places = (np.array(extras.heads)[:, None] << 32) + np.arange(self.segments.longest[1])
        key_seeds = feature_seeds(f"attention {layer}", places).to(q.device).unsqueeze(1)  # [heads, 1, positions]

        def kept(seeds: Tensor, queries: slice, keys: slice) -> Tensor:
            return ~dropped(seeds[queries], key_seeds[..., keys], self.dropout) / (1 - self.dropout)

        if self.gather:
            k, v = self.gather(k), self.gather(v)
        each = zip(self.segments.split(q, k, v), self.dropout_seeds.split(self.segments.queries), strict=True)
        explicit = partial(explicit_attention, window=self.windows[layer], sinks=extras.sinks)
        return torch.cat([explicit(*segment, kept=partial(kept, seeds)) for segment, seeds in each])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention within a window, with any soft cap on its scores and any sinks, one for each head."""
        if self.gather:
            k, v = self.gather(k), self.gather(v)
        explicit = partial(explicit_attention, window=window, cap=cap, sinks=sinks)
        if cap:  # no kernel of ours has it
            out = torch.cat([explicit(*segment) for segment in self.segments.split(q, k, v)])
        else:
            out = attention(q, k, v, self.segments, window, sinks)
        if not self.bidirectional:
            return out
        parts, done = [], 0
        for own, seen in self.bidirectional:
            keys = slice(seen.start, seen.stop)
            parts += [out[done : own.start], explicit(q[own.start : own.stop], k[keys], v[keys], causal=False)]
            done = own.stop
        return torch.cat([*parts, out[done:]])
