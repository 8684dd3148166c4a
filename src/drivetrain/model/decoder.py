"""The decoder. Its modules are named as in Hugging Face checkpoints, apart from the fused matrices."""

import torch
from torch import Tensor, nn

from drivetrain.model import kernels
from drivetrain.model.attention import Attend
from drivetrain.model.experts import MixtureOfExperts
from drivetrain.model.head import Head
from drivetrain.model.layers import Embedding, Linear, Mlp, Norm
from drivetrain.model.rope import frequencies
from drivetrain.model.shape import Shape


class AttentionCore(nn.Module):
    """The one step in which tokens meet. This is the module to replace when they live on other ranks."""

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        return attend(self.layer, q, k, v)


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.head_dim, self.group = shape.head_dim, shape.heads // shape.kv_heads
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.qkv_proj = Linear(shape.width, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, shape.qkv_bias)
        self.q_norm = Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.core = AttentionCore(layer)
        self.o_proj = Linear(queries, shape.width, shape.out_bias)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv_proj(x, keys).unflatten(1, (-1, self.head_dim))
        kv_heads = qkv.shape[1] // (self.group + 2)
        q, k, v = qkv.split([self.group * kv_heads, kv_heads, kv_heads], 1)
        # A view of the values would keep the unrotated queries and keys alive until the backward pass.
        return kernels.rotate(self.q_norm(q), cos, sin), kernels.rotate(self.k_norm(k), cos, sin), v.contiguous()


class Layer(nn.Module):
    """The two halves around attention treat each token alone, so they compile once for batches of any layout."""

    def __init__(self, shape: Shape, index: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape, index)
        self.post_attention_layernorm = Norm(shape.width, shape.norm_eps)
        self.mlp: nn.Module
        if shape.mixture and index in shape.mixture.layers:
            self.mlp = MixtureOfExperts(shape.width, shape.mixture)
        else:
            self.mlp = Mlp(shape.width, shape.mlp_width, shape.mlp_bias)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, rows: Tensor | None, keys: Tensor | None
    ) -> Tensor:
        mixed = self.self_attn.core(*self.before_attention(x, cos, sin, keys), attend).flatten(1)
        if rows is not None:
            x, mixed, keys = x.index_select(0, rows), mixed.index_select(0, rows), None if keys is None else keys[rows]
        return self.after_attention(x, mixed, keys)

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor | None) -> tuple[Tensor, ...]:
        return self.self_attn.project(self.input_layernorm(x), cos, sin, keys)

    def after_attention(self, x: Tensor, mixed: Tensor, keys: Tensor | None) -> Tensor:
        x = x + self.self_attn.o_proj(mixed, keys)
        return x + self.mlp(self.post_attention_layernorm(x), keys)


class Decoder(nn.Module):
    def __init__(self, shape: Shape, layers: range | None = None) -> None:
        """With only some layers, it has the embedding if it has the first, and the head if it has the last."""
        super().__init__()
        self.shape, layers, ids = shape, layers or range(shape.layers), range(shape.vocab_size)
        self.first, self.last = layers.start == 0, layers.stop == shape.layers
        if self.first:
            self.embed_tokens = Embedding(shape.width, ids, shape.padding_id)
        self.layers = nn.ModuleDict({str(index): Layer(shape, index) for index in layers})
        if self.last:
            self.norm = Norm(shape.width, shape.norm_eps)
            self.lm_head = Head(shape.width, ids)
        self.tie()
        self.selects_early = True
        """Whether the last layer's MLP runs only on the rows that are asked for."""
        # Not a buffer: it stays fp32 whatever the weights become.
        self.frequencies, self.amplitude = frequencies(shape.rope, shape.head_dim)

    def tie(self) -> None:
        if self.shape.tied and self.first and self.last:
            self.lm_head.weight = self.embed_tokens.weight

    def adopt(self, parameters: dict[str, nn.Parameter]) -> None:
        """Puts these in the place of its own, by name."""
        for name, parameter in parameters.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, parameter)
        self.tie()

    @property
    def device(self) -> torch.device:
        return next(self.layers.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.layers.parameters()).dtype

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        rows: Tensor | None = None,
        ids: Tensor | None = None,
        temperature: float = 1,
        keys: Tensor | None = None,
    ) -> Tensor:
        """From tokens to the final hidden states of the given rows, or of all; with `ids`, to their log-probabilities.

        Without the first or the last layer, it takes or gives the states between layers instead. With `keys`, one
        for each token, adapters drop some of their inputs.
        """
        if self.first:
            x = self.embed_tokens(x)
            if torch.is_grad_enabled():  # even a stage with nothing to train must take part in the backward pass
                x.requires_grad_()
        if self.frequencies.device != x.device:
            self.frequencies = self.frequencies.to(x.device)
        angles = positions[:, None, None].float() * self.frequencies
        cos, sin = ((wave * self.amplitude).to(x.dtype) for wave in (angles.cos().repeat(1, 1, 2), angles.sin()))
        early, late = (rows, None) if self.selects_early else (None, rows)
        for index, layer in self.layers.items():
            x = layer(x, cos, sin, attend, early if int(index) == self.shape.layers - 1 else None, keys)
        if not self.last:
            return x
        x = self.norm(x) if late is None else self.norm(x).index_select(0, late)
        return x if ids is None else self.lm_head(x if temperature == 1 else x / temperature, ids)
