"""An architecture in the terms that the decoder needs. Families differ only in these values."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MoeSpec:
    """The architecture of a model's MoE layers."""

    layers: frozenset[int]  # the others are dense
    num_experts: int
    top_k: int  # experts per token
    intermediate_size: int
    renormalize: bool  # whether the active experts' weights are scaled to add up to one
    shared_intermediate_size: int = 0
    shared_gate: bool = False


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture: its sizes and options, without weights."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_windows: tuple[int | None, ...]  # for each layer, how many tokens a token sees, itself included
    rope: dict[str, Any]  # as transformers' `rope_parameters`
    context_length: int
    norm_eps: float
    init_std: float
    tied_embeddings: bool
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    padding_id: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    moe: MoeSpec | None = None
    mtp_depth: int = 0  # extra layers like the last, each of which predicts one token further
    trained_ids: tuple[int, ...] = ()  # the tokens whose rows of the embedding and head are trained beside any adapters

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def layer_macs(self) -> float:
        """Multiply-adds in an average layer's matrices, for one token."""
        inner: float = self.intermediate_size
        if moe := self.moe:
            active = moe.top_k * moe.intermediate_size + moe.shared_intermediate_size
            inner += (active - inner) * len(moe.layers) / self.num_layers
        return self.hidden_size * (2 * (self.num_heads + self.num_kv_heads) * self.head_dim + 3 * inner)

    def forward_macs(self, tokens: int, targets: int) -> float:
        """Multiply-adds in the forward pass over one sequence."""
        windows = self.sliding_windows + self.sliding_windows[-1:] * self.mtp_depth
        seen = sum(min(tokens / 2, window or tokens) for window in windows)
        per_token = (self.num_layers + self.mtp_depth) * self.layer_macs + 2 * self.num_heads * self.head_dim * seen
        per_token += self.mtp_depth * 2 * self.hidden_size**2
        return tokens * per_token + (1 + self.mtp_depth) * targets * self.hidden_size * self.vocab_size
