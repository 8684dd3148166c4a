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
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.head_dim, self.group = spec.head_dim, spec.num_heads // spec.num_kv_heads
        queries, dropout_seeds = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self.qkv_proj = Linear(
            spec.hidden_size, {"q_proj": queries, "k_proj": dropout_seeds, "v_proj": dropout_seeds}, spec.qkv_bias
        )
        self.normed, self.eps = spec.qk_norm, spec.norm_eps
        if self.normed:
            self.q_norm, self.k_norm = RMSNorm(spec.head_dim, self.eps), RMSNorm(spec.head_dim, self.eps)
        self.core = AttentionCore(layer)
        self.o_proj = Linear(queries, spec.hidden_size, spec.out_bias)

    def forward(self, x: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """The fused projection. The layer takes it on through `split_heads`, `core` and `o_proj`."""
        return self.qkv_proj(x, dropout_seeds)

    def split_heads(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = qkv.unflatten(1, (-1, self.head_dim))
        norms = (self.q_norm.weight, self.k_norm.weight) if self.normed else None
        return elementwise.split_heads(qkv, qkv.shape[1] // (self.group + 2), cos, sin, norms, self.eps)


class TransformerBlock(nn.Module):
    """The two halves around attention treat each token alone, so they compile once for batches of any layout."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec, index)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp: nn.Module
        if spec.moe and index in spec.moe.layers:
            self.mlp = MixtureOfExperts(spec.hidden_size, spec.moe)
        else:
            self.mlp = Mlp(spec.hidden_size, spec.intermediate_size, spec.mlp_bias)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        attend: AttentionFn,
        rows: Tensor | None,
        dropout_seeds: Tensor | None,
        watched: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """If it is watched and has experts, also gives its router's logits for the tokens that this rank holds."""
        attention = self.self_attn
        mixed = attention.core(
            *attention.split_heads(self.before_attention(x, dropout_seeds), cos, sin), attend
        ).flatten(1)
        if rows is not None:
            x, mixed, dropout_seeds = (
                x.index_select(0, rows),
                mixed.index_select(0, rows),
                None if dropout_seeds is None else dropout_seeds[rows],
            )
        return self.after_attention(x, mixed, dropout_seeds, watched)

    def before_attention(self, x: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        return self.self_attn(self.input_layernorm(x), dropout_seeds)

    def after_attention(
        self, x: Tensor, mixed: Tensor, dropout_seeds: Tensor | None, watched: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, normed = self.add_norm(x, self.self_attn.o_proj(mixed, dropout_seeds))
        logits = self.mlp.gate(normed) if watched and isinstance(self.mlp, MixtureOfExperts) else None
        return x + self.mlp(normed, dropout_seeds), logits

    def add_norm(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        x = x + update
        return x, self.post_attention_layernorm(x)


class MtpBlock(nn.Module):
    """One depth of multi-token prediction, built as Megatron's is."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.token_norm, self.state_norm = (
            RMSNorm(spec.hidden_size, spec.norm_eps),
            RMSNorm(spec.hidden_size, spec.norm_eps),
        )
        self.join_proj = Linear(2 * spec.hidden_size, spec.hidden_size)
        self.layer = TransformerBlock(spec, spec.num_layers - 1)
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)

    def forward(self, embedded: Tensor, state: Tensor, run: Callable[[TransformerBlock, Tensor], Tensor]) -> Tensor:
        joined = self.join_proj(torch.cat([self.token_norm(embedded), self.state_norm(state)], 1))
        return self.norm(run(self.layer, joined))


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, layers: range | None = None) -> None:
        """With only some layers, it has the embedding if it has the first, and the head if it has the last."""
        super().__init__()
        self.spec, layers, ids = spec, layers or range(spec.num_layers), range(spec.vocab_size)
        self.is_first_stage, self.is_last_stage = layers.start == 0, layers.stop == spec.num_layers
        self.has_embedding = self.is_first_stage or (self.is_last_stage and spec.mtp_depth > 0)
        if self.has_embedding:
            self.embed_tokens = Embedding(spec.hidden_size, ids, spec.padding_id)
        self.layers = nn.ModuleDict({str(index): TransformerBlock(spec, index) for index in layers})
        if self.is_last_stage:
            self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
            self.lm_head = LMHead(spec.hidden_size, ids)
            self.before_head = nn.Identity()  # a place for hooks
        self.ahead = nn.ModuleList(MtpBlock(spec) for _ in range(spec.mtp_depth * self.is_last_stage))
        self.tie()
        self.selects_early = True
        """Whether the last layer's MLP runs only on the rows that are asked for."""
        # Not a buffer: it stays fp32 whatever the weights become.
        self.inv_freq, self.rope_scale = frequencies(spec.rope, spec.head_dim)

    def tie(self) -> None:
        if self.spec.tied_embeddings and self.has_embedding and self.is_last_stage:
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
        dropout_seeds: Tensor | None = None,
        read: HeadFn | None = None,
        ahead: Sequence[tuple[Tensor, Tensor]] = (),
        watch: RouterHook | None = None,
    ) -> Tensor:
        """From tokens to the final hidden states of the given rows, or of all; or to what `read` makes of those.

        Without the first or the last layer, it takes or gives the states between layers instead. With seeds, one
        for each token, adapters drop some of their inputs. `ahead` has the later tokens and the rows for each depth.
        """
        if self.is_first_stage:
            x = self.embed_tokens(x)
            if torch.is_grad_enabled():  # even a stage with nothing to train must take part in the backward pass
                x.requires_grad_()
        if self.inv_freq.device != x.device:
            self.inv_freq = self.inv_freq.to(x.device)
        angles = positions[:, None, None].float() * self.inv_freq
        cos, sin = ((wave * self.rope_scale).to(x.dtype) for wave in (angles.cos().repeat(1, 1, 2), angles.sin()))
        early, late = (rows, None) if self.selects_early and not (ahead or watch) else (None, rows)

        def run(index: int, layer: nn.Module, x: Tensor) -> Tensor:
            x, logits = layer(
                x, cos, sin, attend, early if index == self.spec.num_layers - 1 else None, dropout_seeds, bool(watch)
            )
            return watch(index, x, logits) if watch and logits is not None else x

        def chosen(x: Tensor, rows: Tensor | None) -> Tensor:
            return self.before_head(x) if rows is None else self.before_head(x).index_select(0, rows)

        for index, layer in self.layers.items():
            x = run(int(index), layer, x)
        if not self.is_last_stage:
            return x
        states = [chosen(x := self.norm(x), late)]
        for depth, (tokens, its_rows) in enumerate(ahead):
            x = self.ahead[depth](self.embed_tokens(tokens), x, partial(run, self.spec.num_layers + depth))
            states.append(chosen(x, its_rows))
        return read(self.lm_head, states) if read else states[0]
