"""DeltaNet's convolution and recurrence over a packed batch: each segment goes on from where its parent ended."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.data.packing import PackingLayout, to_device
from drivetrain.kernels.delta_rule import Chunks, delta_rule
from drivetrain.kernels.elementwise import Gather
from drivetrain.model.layer_specs import DeltaNetSpec
from drivetrain.model.spec import ModelSpec


class RecurrenceFn(Protocol):
    """The convolution and the delta rule over one batch. It is made once per batch, and called by every such layer."""

    def __call__(self, layer: int, qkv: Tensor, filters: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """qkv is [tokens, channels], `filters` [channels, kernel_size] and the result [tokens, heads, value_dim]."""


def split_channels(qkv: Tensor, heads: int, spec: DeltaNetSpec) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v from the convolution's output, each with that many heads."""
    keys = (qkv.shape[1] - heads * spec.value_dim) // 2
    q, k, v = F.silu(qkv).split([keys, keys, heads * spec.value_dim], 1)
    q, k = (x.unflatten(1, (-1, spec.head_dim)).repeat_interleave(heads * spec.head_dim // keys, 1) for x in (q, k))
    return q, k, v.unflatten(1, (heads, -1))


class _Level(NamedTuple):
    """The segments at one depth of the forest of prefixes."""

    segments: list[int]
    tokens: Tensor
    chunks: Chunks
    parents: Gather | None  # their places in the level before


class PackedRecurrence:
    """A `RecurrenceFn` for a packed batch. No state and no convolution crosses into another sequence."""

    def __init__(self, layout: PackingLayout, spec: ModelSpec, device: torch.device, keep: bool = False) -> None:
        assert spec.deltanet
        self.layout, self.spec, self.device, self.keep = layout, spec.deltanet, device, keep
        self.ends: dict[int, tuple[Tensor, Tensor]] = {}
        """With `keep`, each layer's last inputs of the convolution and its state, after each sequence."""

    def __call__(self, layer: int, qkv: Tensor, filters: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        with_context, own, tails = self._convolution
        inputs, before = with_context(F.pad(qkv, (0, 0, 0, 1))), self.spec.kernel_size - 1
        convolved = inputs[before:] * filters[:, before].float()
        for tap in range(before):
            convolved = convolved.addcmul(inputs[tap : tap - before], filters[:, tap])
        q, k, v = split_channels(convolved.index_select(0, own).to(qkv.dtype), beta.shape[1], self.spec)

        outs, states = list[Tensor](), list[Tensor]()
        for level in self._levels:
            own_q, own_k, own_v, decays, betas = (x.index_select(0, level.tokens) for x in (q, k, v, log_decay, beta))
            start = level.parents(states[-1]) if level.parents else None
            out, state = delta_rule(own_q, own_k, own_v, decays, betas, start, level.chunks)
            outs.append(out)
            states.append(state)
        if self.keep:
            places = np.argsort([segment for level in self._levels for segment in level.segments])[self.layout.leaves]
            self.ends[layer] = inputs[tails], torch.cat(states)[to_device(places, self.device)]
        return torch.cat(outs).index_select(0, self._unsorted)

    @cached_property
    def _convolution(self) -> tuple[Gather, Tensor, Tensor]:
        """What puts the tokens before it, or zeros, in front of each segment; each token's place in the output; and
        the places of each sequence's last inputs."""
        layout, before = self.layout, self.spec.kernel_size - 1
        total, lengths = layout.offsets[-1], np.diff(layout.offsets)
        padded = (np.concatenate([np.full(before, total), seen]) for seen in layout.visible())
        rows = np.concatenate([each[-before - length :] for each, length in zip(padded, lengths, strict=True)])
        own = np.arange(total) + before * np.arange(len(lengths)).repeat(lengths)
        tails = (lengths + before).cumsum()[layout.leaves, None] + np.arange(-before, 0)
        rows_there, own_there, tails_there = (to_device(each, self.device) for each in (rows, own, tails))
        return Gather(rows_there, total + 1), own_there, tails_there

    @cached_property
    def _levels(self) -> list[_Level]:
        segments, offsets, levels = self.layout.segments, self.layout.offsets, list[_Level]()
        places: dict[int | None, int] = {None: 0}
        while members := [index for index, segment in enumerate(segments) if segment.parent in places]:
            members.sort(key=lambda index: -len(segments[index].tokens))
            tokens = np.concatenate([np.arange(offsets[index], offsets[index + 1]) for index in members])
            parents = to_device(np.array([places[segments[index].parent] for index in members]), self.device)
            chunks = Chunks([len(segments[index].tokens) for index in members], self.device)
            gather = Gather(parents, len(places)) if levels else None
            levels.append(_Level(members, to_device(tokens, self.device), chunks, gather))
            places = {index: place for place, index in enumerate(members)}
        return levels

    @cached_property
    def _unsorted(self) -> Tensor:
        """Each token's place among those of all the levels."""
        return torch.cat([level.tokens for level in self._levels]).argsort()
