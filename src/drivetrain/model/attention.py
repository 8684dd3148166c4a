"""Causal attention over a packed batch: each segment sees its ancestors and itself."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.packing import PackingLayout, to_device
from drivetrain.kernels.attention import Segments, attention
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

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.gather:
            k, v = self.gather(k), self.gather(v)
        return attention(q, k, v, self.segments, self.windows[layer])
