"""The decoder. Its modules are named as in Hugging Face checkpoints, apart from the fused matrices."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from drivetrain.kernels import elementwise
from drivetrain.model.attention import AttentionFn
from drivetrain.model.head import LMHead
from drivetrain.model.layers import Embedding, Linear, Mlp, RMSNorm
from drivetrain.model.moe import MixtureOfExperts
from drivetrain.model.rope import frequencies
from drivetrain.model.spec import ModelSpec

HeadFn = Callable[[LMHead, list[Tensor]], Tensor]
"""Gets the final states of the chosen rows, and then those of each depth of multi-token prediction."""
RouterHook = Callable[[int, Tensor, Tensor], Tensor]
"""Gets a layer's number, its output and its router's logits. It returns the output, perhaps with a loss tied to it."""


class AttentionCore(nn.Module):
    """The one step in which tokens meet. This is the module to replace when they live on other ranks."""

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> Tensor:
        return attend(self.layer, q, k, v)


class Attention(nn.Module):
    def __init__(self, shape: ModelSpec, layer: int) -> None:
        super().__init__()
        self.head_dim, self.group = shape.head_dim, shape.heads // shape.kv_heads
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.qkv_proj = Linear(shape.width, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, shape.qkv_bias)
        self.normed, self.eps = shape.qk_norm, shape.norm_eps
        if self.normed:
            self.q_norm, self.k_norm = RMSNorm(shape.head_dim, self.eps), RMSNorm(shape.head_dim, self.eps)
        self.core = AttentionCore(layer)
        self.o_proj = Linear(queries, shape.width, shape.out_bias)

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        """The fused projection. The layer takes it on through `split_heads`, `core` and `o_proj`."""
        return self.qkv_proj(x, keys)

    def split_heads(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = qkv.unflatten(1, (-1, self.head_dim))
        norms = (self.q_norm.weight, self.k_norm.weight) if self.normed else None
        return elementwise.split_heads(qkv, qkv.shape[1] // (self.group + 2), cos, sin, norms, self.eps)


class TransformerBlock(nn.Module):
    """The two halves around attention treat each token alone, so they compile once for batches of any layout."""

    def __init__(self, shape: ModelSpec, index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape, index)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp: nn.Module
        if shape.mixture and index in shape.mixture.layers:
            self.mlp = MixtureOfExperts(shape.width, shape.mixture)
        else:
            self.mlp = Mlp(shape.width, shape.mlp_width, shape.mlp_bias)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        attend: AttentionFn,
        rows: Tensor | None,
        keys: Tensor | None,
        watched: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """If it is watched and has experts, also gives its router's logits for the tokens that this rank holds."""
        attention = self.self_attn
        mixed = attention.core(*attention.split_heads(self.before_attention(x, keys), cos, sin), attend).flatten(1)
        if rows is not None:
            x, mixed, keys = x.index_select(0, rows), mixed.index_select(0, rows), None if keys is None else keys[rows]
        return self.after_attention(x, mixed, keys, watched)

    def before_attention(self, x: Tensor, keys: Tensor | None) -> Tensor:
        return self.self_attn(self.input_layernorm(x), keys)

    def after_attention(
        self, x: Tensor, mixed: Tensor, keys: Tensor | None, watched: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, normed = self.add_norm(x, self.self_attn.o_proj(mixed, keys))
        logits = self.mlp.gate(normed) if watched and isinstance(self.mlp, MixtureOfExperts) else None
        return x + self.mlp(normed, keys), logits

    def add_norm(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        x = x + update
        return x, self.post_attention_layernorm(x)


class MtpBlock(nn.Module):
    """One depth of multi-token prediction, built as Megatron's is."""

    def __init__(self, shape: ModelSpec) -> None:
        super().__init__()
        self.token_norm, self.state_norm = RMSNorm(shape.width, shape.norm_eps), RMSNorm(shape.width, shape.norm_eps)
        self.join_proj = Linear(2 * shape.width, shape.width)
        self.layer = TransformerBlock(shape, shape.layers - 1)
        self.norm = RMSNorm(shape.width, shape.norm_eps)

    def forward(self, embedded: Tensor, state: Tensor, run: Callable[[TransformerBlock, Tensor], Tensor]) -> Tensor:
        joined = self.join_proj(torch.cat([self.token_norm(embedded), self.state_norm(state)], 1))
        return self.norm(run(self.layer, joined))


class Decoder(nn.Module):
    def __init__(self, shape: ModelSpec, layers: range | None = None) -> None:
        """With only some layers, it has the embedding if it has the first, and the head if it has the last."""
        super().__init__()
        self.shape, layers, ids = shape, layers or range(shape.layers), range(shape.vocab_size)
        self.first, self.last = layers.start == 0, layers.stop == shape.layers
        self.embeds = self.first or (self.last and shape.ahead > 0)
        if self.embeds:
            self.embed_tokens = Embedding(shape.width, ids, shape.padding_id)
        self.layers = nn.ModuleDict({str(index): TransformerBlock(shape, index) for index in layers})
        if self.last:
            self.norm = RMSNorm(shape.width, shape.norm_eps)
            self.lm_head = LMHead(shape.width, ids)
            self.before_head = nn.Identity()  # a place for hooks
        self.ahead = nn.ModuleList(MtpBlock(shape) for _ in range(shape.ahead * self.last))
        self.tie()
        self.selects_early = True
        """Whether the last layer's MLP runs only on the rows that are asked for."""
        # Not a buffer: it stays fp32 whatever the weights become.
        self.frequencies, self.amplitude = frequencies(shape.rope, shape.head_dim)

    def tie(self) -> None:
        if self.shape.tied and self.embeds and self.last:
            self.lm_head.weight = self.embed_tokens.weight

    def adopt(self, parameters: dict[str, nn.Parameter]) -> None:
        """Puts these in the place of its own, by name."""
        for name, parameter in parameters.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, parameter)
        self.tie()

    @property
    def blocks(self) -> list[TransformerBlock]:
        """Its layers, with those of multi-token prediction."""
        return [module for module in self.modules() if isinstance(module, TransformerBlock)]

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
        attend: AttentionFn,
        rows: Tensor | None = None,
        keys: Tensor | None = None,
        read: HeadFn | None = None,
        ahead: Sequence[tuple[Tensor, Tensor]] = (),
        watch: RouterHook | None = None,
    ) -> Tensor:
        """From tokens to the final hidden states of the given rows, or of all; or to what `read` makes of those.

        Without the first or the last layer, it takes or gives the states between layers instead. With `keys`, one
        for each token, adapters drop some of their inputs. `ahead` has the later tokens and the rows for each depth.
        """
        if self.first:
            x = self.embed_tokens(x)
            if torch.is_grad_enabled():  # even a stage with nothing to train must take part in the backward pass
                x.requires_grad_()
        if self.frequencies.device != x.device:
            self.frequencies = self.frequencies.to(x.device)
        angles = positions[:, None, None].float() * self.frequencies
        cos, sin = ((wave * self.amplitude).to(x.dtype) for wave in (angles.cos().repeat(1, 1, 2), angles.sin()))
        early, late = (rows, None) if self.selects_early and not (ahead or watch) else (None, rows)

        def run(index: int, layer: nn.Module, x: Tensor) -> Tensor:
            x, logits = layer(x, cos, sin, attend, early if index == self.shape.layers - 1 else None, keys, bool(watch))
            return watch(index, x, logits) if watch and logits is not None else x

        def chosen(x: Tensor, rows: Tensor | None) -> Tensor:
            return self.before_head(x) if rows is None else self.before_head(x).index_select(0, rows)

        for index, layer in self.layers.items():
            x = run(int(index), layer, x)
        if not self.last:
            return x
        states = [chosen(x := self.norm(x), late)]
        for depth, (tokens, its_rows) in enumerate(ahead):
            x = self.ahead[depth](self.embed_tokens(tokens), x, partial(run, self.shape.layers + depth))
            states.append(chosen(x, its_rows))
        return read(self.lm_head, states) if read else states[0]
