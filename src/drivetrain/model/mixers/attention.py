"""Grouped-query attention."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from drivetrain.kernels import elementwise
from drivetrain.model.attention import AttentionExtras
from drivetrain.model.backbone import ModelInputs
from drivetrain.model.layer_specs import AttentionSpec, NormSpec
from drivetrain.model.layers import Linear, make_norm
from drivetrain.model.mixers.mixer import HeadShare, Mixer, Rope, rows_of
from drivetrain.model.roles import Role


class AttentionCore(nn.Module):
    """The attention itself, without its projections. Context parallelism replaces this module."""

    def __init__(self, layer: int, heads: range) -> None:
        super().__init__()
        self.layer, self.heads = layer, heads

    def forward(
        self, batch: ModelInputs, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, latent: Tensor | None = None
    ) -> Tensor:
        """`sinks` are those of all the model's heads."""
        own = None if sinks is None else sinks[self.heads.start : self.heads.stop]
        return batch.attend(self.layer, q, k, v, AttentionExtras(self.heads, own, latent))


class Attention(Mixer):
    """Grouped-query attention, with any QK norm, partial rope, output gate and sinks."""

    roles: ClassVar = {"sinks": Role.OFFSET}
    spec: AttentionSpec

    def __init__(self, spec: AttentionSpec, hidden_size: int, norm: NormSpec, layer: int) -> None:
        super().__init__(spec)
        self.spec, self.norm = spec, norm
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        parts = {"q_proj": q_size * (1 + spec.output_gate), "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = Linear(hidden_size, parts, spec.qkv_bias)
        if spec.qk_norm:
            self.q_norm, self.k_norm = make_norm(spec.head_dim, norm), make_norm(spec.head_dim, norm)
        self.sinks = nn.Parameter(torch.empty(spec.num_heads)) if spec.sinks else None
        self.core = AttentionCore(layer, self.share.heads)
        self.o_proj = Linear(q_size, hidden_size, spec.out_bias, role=Role.OUTPUT)

    @property
    def output(self) -> Linear:
        return self.o_proj

    def keep_heads(self, share: HeadShare) -> None:
        self.share, self.core.heads, width = share, share.heads, self.spec.head_dim
        queries = rows_of(share.heads, width * (1 + self.spec.output_gate))
        self.qkv_proj.keep_outputs({"q_proj": queries, "k_proj": share.kv_rows, "v_proj": share.kv_rows})
        self.o_proj.keep_inputs(rows_of(share.heads, width))

    def forward(self, x: Tensor, dropout_seeds: Tensor | None) -> tuple[Tensor, ...]:
        return (self.qkv_proj(x, dropout_seeds),)

    def mix(self, projected: tuple[Tensor, ...], rope: Rope, batch: ModelInputs) -> Tensor:
        (qkv,), spec, kv_heads = projected, self.spec, len(self.share.kv_heads)
        if self.exchange:
            queries = len(self.qkv_proj.out_ranges["q_proj"])
            qkv = torch.cat([qkv[:, :queries], self.exchange(qkv[:, queries:])], 1)
        qkv, gate = qkv.unflatten(1, (-1, spec.head_dim)), None
        if spec.rotary == 1 and self.norm.kind == "rms" and not spec.output_gate:  # one kernel does all of this
            norms = (self.q_norm.weight, self.k_norm.weight) if spec.qk_norm else None
            q, k, v = elementwise.split_heads(qkv, kv_heads, *rope, norms, self.norm.eps)
        else:
            q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
            if spec.output_gate:
                q, gate = q.unflatten(1, (-1, 2)).unbind(2)
            if spec.qk_norm:
                q, k = self.q_norm(q.contiguous()), self.k_norm(k.contiguous())
            q, k, v = self._rotated(q, rope), self._rotated(k, rope), v.contiguous()
        out = self.core(batch, q, k, v, self.sinks)
        return (out if gate is None else out * gate.sigmoid()).flatten(1)

    def _rotated(self, x: Tensor, rope: Rope) -> Tensor:
        """Rope on each head's first channels."""
        if not (turned := self.spec.rotary_dim):
            return x.contiguous()
        return torch.cat([elementwise.rotate(x[..., :turned].contiguous(), *rope), x[..., turned:]], 2)
