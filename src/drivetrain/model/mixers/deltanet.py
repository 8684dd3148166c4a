"""Gated DeltaNet (Yang et al., 2024), as Qwen3.5 has it."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.model.backbone import ModelInputs
from drivetrain.model.layer_specs import DeltaNetSpec, NormSpec
from drivetrain.model.layers import Linear, make_norm
from drivetrain.model.mixers.mixer import HeadShare, Mixer, Rope, rows_of
from drivetrain.model.roles import Role


class Filters(nn.Module):
    """The weights of a depthwise convolution."""

    roles: ClassVar = {"weight": Role.CONVOLUTION}

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size))


def channels_of(spec: DeltaNetSpec, heads: Sequence[int], key_heads: Sequence[int], all_key_heads: int) -> np.ndarray:
    """Some heads' places among channels that have that many heads of queries, as many of keys, and then the values."""
    keys = (np.array(key_heads)[:, None] * spec.head_dim + np.arange(spec.head_dim)).flatten()
    values = (np.array(heads)[:, None] * spec.value_dim + np.arange(spec.value_dim)).flatten()
    width = all_key_heads * spec.head_dim
    return np.concatenate([keys, width + keys, 2 * width + values])


class DeltaCore(nn.Module):
    """The convolution and the recurrence for some heads. Context parallelism replaces this module."""

    def __init__(self, spec: DeltaNetSpec, layer: int, heads: range, key_heads: Sequence[int]) -> None:
        super().__init__()
        self.layer, self.heads = layer, heads
        self.channels = torch.from_numpy(channels_of(spec, heads, key_heads, spec.num_kv_heads))  # not a buffer

    def forward(
        self, batch: ModelInputs, qkv: Tensor, gates: Tensor, filters: Tensor, rates: Tensor, offsets: Tensor
    ) -> Tensor:
        """[tokens, heads, value_dim]. The `filters`, and the decay's `rates` and `offsets`, are the whole layer's."""
        assert batch.recur
        self.channels = self.channels.to(qkv.device)
        (write, forget), own = gates.chunk(2, 1), slice(self.heads.start, self.heads.stop)
        log_decay = -rates[own].float().exp() * F.softplus(forget.float() + offsets[own])
        own_filters = filters.index_select(0, self.channels).squeeze(1)
        return batch.recur(self.layer, qkv, own_filters, log_decay, write.sigmoid())


class DeltaNet(Mixer):
    """A Gated DeltaNet layer: its projections, its core and a gated norm."""

    name = "linear_attn"
    roles: ClassVar = {"dt_bias": Role.SCALE, "A_log": Role.DECAY_RATE}
    spec: DeltaNetSpec

    def __init__(self, spec: DeltaNetSpec, hidden_size: int, norm: NormSpec, layer: int) -> None:
        super().__init__(spec)
        self.spec, keys, values = spec, spec.num_kv_heads * spec.head_dim, spec.num_heads * spec.value_dim
        parts = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values, "in_proj_z": values}
        self.in_proj = Linear(hidden_size, parts)
        self.in_gates = Linear(hidden_size, dict.fromkeys(("in_proj_b", "in_proj_a"), spec.num_heads), role=Role.GATE)
        self.conv1d = Filters(2 * keys + values, spec.kernel_size)
        self.dt_bias, self.A_log = nn.Parameter(torch.empty(spec.num_heads)), nn.Parameter(torch.empty(spec.num_heads))
        self.core = DeltaCore(spec, layer, self.share.heads, self.share.kv_heads)
        self.norm = make_norm(spec.value_dim, NormSpec(norm.eps))
        self.out_proj = Linear(values, hidden_size, role=Role.OUTPUT)

    @property
    def output(self) -> Linear:
        return self.out_proj

    def keep_heads(self, share: HeadShare) -> None:
        self.share, values = share, rows_of(share.heads, self.spec.value_dim)
        ranges = share.kv_rows, share.kv_rows, values, values
        self.in_proj.keep_outputs(dict(zip(self.in_proj.out_ranges, ranges, strict=True)))
        self.in_gates.keep_outputs(dict.fromkeys(self.in_gates.out_ranges, share.heads))
        self.core = DeltaCore(self.spec, self.core.layer, share.heads, share.kv_heads)
        self.out_proj.keep_inputs(values)

    def forward(self, x: Tensor, dropout_seeds: Tensor | None) -> tuple[Tensor, ...]:
        return self.in_proj(x, dropout_seeds), self.in_gates(x, dropout_seeds)

    def mix(self, projected: tuple[Tensor, ...], rope: Rope, batch: ModelInputs) -> Tensor:
        (qkvz, gates), keys, values = projected, 2 * len(self.share.kv_rows), len(self.out_proj.in_range)
        qkv, z = qkvz.split([keys + values, values], 1)
        if self.exchange:
            qkv = torch.cat([self.exchange(qkv[:, :keys]), qkv[:, keys:]], 1)
        out = self.core(batch, qkv, gates, self.conv1d.weight, self.A_log, self.dt_bias)
        return self.norm(out.contiguous()).flatten(1) * F.silu(z.contiguous())  # a view would keep q, k and v alive
