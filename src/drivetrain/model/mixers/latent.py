"""Multi-head latent attention, as in DeepSeek-V2 (2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.kernels import elementwise
from drivetrain.model.backbone import ModelInputs
from drivetrain.model.layer_specs import LatentAttentionSpec, NormSpec
from drivetrain.model.layers import Linear, make_norm
from drivetrain.model.mixers.attention import AttentionCore
from drivetrain.model.mixers.mixer import HeadShare, Mixer, Rope, rows_of
from drivetrain.model.roles import Role

LATENT_NORM = NormSpec(1e-6)
"""transformers has this epsilon here, whatever the config says."""


class LatentAttention(Mixer):
    """Attention whose keys and values are expanded from one latent vector.

    A decoding step moves that expansion to the queries and the output, so its cache holds only the latent vector.
    """

    spec: LatentAttentionSpec

    def __init__(self, spec: LatentAttentionSpec, hidden_size: int, layer: int) -> None:
        super().__init__(spec)
        self.spec, heads = spec, spec.num_heads
        if spec.query_rank:
            self.q_a_proj = Linear(hidden_size, spec.query_rank, spec.bias)
            self.q_a_layernorm = make_norm(spec.query_rank, LATENT_NORM)
        name, queries = "q_b_proj" if spec.query_rank else "q_proj", heads * (spec.nope_dim + spec.rotary_dim)
        self.q_proj = Linear(spec.query_rank or hidden_size, {name: queries})
        self.kv_a_proj_with_mqa = Linear(hidden_size, spec.kv_rank + spec.rotary_dim, spec.bias)
        self.kv_a_layernorm = make_norm(spec.kv_rank, LATENT_NORM)
        self.kv_b_proj = Linear(spec.kv_rank, heads * (spec.nope_dim + spec.value_dim))
        self.core = AttentionCore(layer, self.share.heads)
        self.o_proj = Linear(heads * spec.value_dim, hidden_size, spec.bias, role=Role.OUTPUT)
        self._expansion: list[Tensor] = []  # for keys and for values, as [heads, channels, kv_rank]

    @property
    def output(self) -> Linear:
        return self.o_proj

    def keep_heads(self, share: HeadShare) -> None:
        self.share, self.core.heads, spec = share, share.heads, self.spec
        queries = rows_of(share.heads, spec.nope_dim + spec.rotary_dim)
        self.q_proj.keep_outputs(dict.fromkeys(self.q_proj.out_ranges, queries))
        self.kv_b_proj.keep_outputs({"": rows_of(share.heads, spec.nope_dim + spec.value_dim)})
        self.o_proj.keep_inputs(rows_of(share.heads, spec.value_dim))

    def prepare_decoding(self) -> None:
        by_head = self.kv_b_proj.merged_weight().unflatten(0, (len(self.share.heads), -1))
        self._expansion = list(by_head.split([self.spec.nope_dim, self.spec.value_dim], 1))

    def forward(self, x: Tensor, dropout_seeds: Tensor | None) -> tuple[Tensor, ...]:
        spec = self.spec
        narrow = self.q_a_layernorm(self.q_a_proj(x, dropout_seeds)) if spec.query_rank else x
        latent, shared_key = self.kv_a_proj_with_mqa(x, dropout_seeds).split([spec.kv_rank, spec.rotary_dim], 1)
        return self.q_proj(narrow, dropout_seeds), self.kv_a_layernorm(latent.contiguous()), shared_key.contiguous()

    def mix(self, projected: tuple[Tensor, ...], rope: Rope, batch: ModelInputs) -> Tensor:
        (q, latent, shared_key), spec, heads = projected, self.spec, len(self.share.heads)
        q, q_turned = q.unflatten(1, (heads, -1)).split([spec.nope_dim, spec.rotary_dim], 2)
        q_turned, shared_key = self._rotated(q_turned, rope), self._rotated(shared_key.unsqueeze(1), rope)
        cached = torch.cat([latent.unsqueeze(1), shared_key], 2)
        if batch.is_step:
            to_keys, to_values = self._expansion
            q = torch.cat([torch.einsum("thk,hkr->thr", q, to_keys), q_turned], 2)
            out = self.core(batch, self._scaled(q), cached, cached, None)
            return torch.einsum("thr,hvr->thv", out[..., : spec.kv_rank], to_values).flatten(1)

        expanded = self.kv_b_proj(latent, batch.dropout_seeds).unflatten(1, (heads, -1))
        k, v = expanded.split([spec.nope_dim, spec.value_dim], 2)
        q, k = torch.cat([q, q_turned], 2), torch.cat([k, shared_key.expand(-1, heads, -1)], 2)
        q, k, v = (F.pad(x, (0, spec.head_dim - x.shape[2])) if x.shape[2] < spec.head_dim else x for x in (q, k, v))
        out = self.core(batch, self._scaled(q), k, v.contiguous(), None, cached)
        return out[..., : spec.value_dim].flatten(1)

    def _scaled(self, q: Tensor) -> Tensor:
        """Queries that give the model's scale in a kernel which divides by the root of their width."""
        return q * (self.spec.scale * q.shape[2] ** 0.5)

    def _rotated(self, x: Tensor, rope: Rope) -> Tensor:
        if self.spec.interleaved:  # queries and keys get the same new order, which their product does not see
            x = x.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        return elementwise.rotate(x.contiguous(), *rope)
