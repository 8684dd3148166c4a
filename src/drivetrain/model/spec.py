"""An architecture in the terms that the decoder needs. Families differ only in these values."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MoeSpec:
    layers: frozenset[int]  # the others are dense
    experts: int
    active: int  # experts per token
    width: int
    renormalize: bool  # whether the active experts' weights are scaled to add up to one
    shared_width: int = 0
    shared_gate: bool = False


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a token sees, itself included
    rope: dict[str, Any]  # as transformers' `rope_parameters`
    context_length: int
    norm_eps: float
    init_std: float
    tied: bool
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    padding_id: int | None = None  # as in transformers, looking this token up gives its embedding no gradient
    mixture: MoeSpec | None = None
    ahead: int = 0  # extra layers like the last, each of which predicts one token further
    trained_ids: tuple[int, ...] = ()  # the tokens whose rows of the embedding and head are trained beside any adapters

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_work(self) -> float:
        """Multiply-adds in an average layer's matrices, for one token."""
        inner: float = self.mlp_width
        if mixture := self.mixture:
            inner += (mixture.active * mixture.width + mixture.shared_width - inner) * len(mixture.layers) / self.layers
        return self.width * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * inner)

    def work(self, tokens: int, targets: int) -> float:
        """Multiply-adds in the forward pass over one sequence."""
        seen = sum(min(tokens / 2, window or tokens) for window in self.windows + self.windows[-1:] * self.ahead)
        per_token = (self.layers + self.ahead) * self.layer_work + 2 * self.heads * self.head_dim * seen
        per_token += self.ahead * 2 * self.width**2
        return tokens * per_token + (1 + self.ahead) * targets * self.width * self.vocab_size
