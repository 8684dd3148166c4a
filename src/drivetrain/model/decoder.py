"""Our own `Backbone`: one decoder-only transformer for all of our families.

Its modules are named as in Hugging Face checkpoints, apart from the fused matrices.
"""

import torch
from torch import Tensor, nn

from drivetrain.kernels import elementwise
from drivetrain.model.attention import AttentionFn
from drivetrain.model.backbone import ModelInputs, ModelOutputs
from drivetrain.model.head import LMHead
from drivetrain.model.layers import Embedding, Linear, Mlp, RMSNorm
from drivetrain.model.moe import MixtureOfExperts
from drivetrain.model.rope import frequencies
from drivetrain.model.spec import ModelSpec

Rope = tuple[Tensor, Tensor]  # cosines and sines
BlockOutput = tuple[Tensor, Tensor | None]  # hidden states, and any router logits


class AttentionCore(nn.Module):
    """The attention itself, without its projections. Context parallelism replaces this module."""

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> Tensor:
        return attend(self.layer, q, k, v)


class Attention(nn.Module):
    """Grouped-query attention. The block calls its parts in turn, so that each side of `core` can be compiled."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.head_dim, self.num_kv_groups = spec.head_dim, spec.num_heads // spec.num_kv_heads
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        parts = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = Linear(spec.hidden_size, parts, spec.qkv_bias)
        self.qk_norm, self.eps = spec.qk_norm, spec.norm_eps
        if self.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(spec.head_dim, self.eps), RMSNorm(spec.head_dim, self.eps)
        self.core = AttentionCore(layer)
        self.o_proj = Linear(q_size, spec.hidden_size, spec.out_bias)

    def forward(self, x: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """The fused QKV projection. The block takes it on through `split_heads`, `core` and `o_proj`."""
        return self.qkv_proj(x, dropout_seeds)

    def split_heads(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, with any QK norm and with rope applied."""
        qkv = qkv.unflatten(1, (-1, self.head_dim))
        norms = (self.q_norm.weight, self.k_norm.weight) if self.qk_norm else None
        return elementwise.split_heads(qkv, qkv.shape[1] // (self.num_kv_groups + 2), cos, sin, norms, self.eps)


class TransformerBlock(nn.Module):
    """A pre-norm block. Its two halves around attention treat each token alone, so they compile once for any batch."""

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

    def forward(self, x: Tensor, rope: Rope, batch: ModelInputs, kept: Tensor | None) -> BlockOutput:
        """The output, for the `kept` tokens or for all; and the router's logits, if the batch asks for them."""
        attention, seeds = self.self_attn, batch.dropout_seeds
        q, k, v = attention.split_heads(self.before_attention(x, seeds), *rope)
        attended = attention.core(q, k, v, batch.attend).flatten(1)
        if kept is not None:
            x, attended = x.index_select(0, kept), attended.index_select(0, kept)
            seeds = None if seeds is None else seeds[kept]
        return self.after_attention(x, attended, seeds, batch.output_router_logits)

    def before_attention(self, x: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """The input norm and the QKV projection."""
        return self.self_attn(self.input_layernorm(x), dropout_seeds)

    def after_attention(
        self, x: Tensor, attended: Tensor, dropout_seeds: Tensor | None, output_router_logits: bool
    ) -> BlockOutput:
        """The output projection and the MLP, with their residuals. Also returns any router logits."""
        x, normed = self.add_norm(x, self.self_attn.o_proj(attended, dropout_seeds))
        logits = self.mlp.gate(normed) if output_router_logits and isinstance(self.mlp, MixtureOfExperts) else None
        return x + self.mlp(normed, dropout_seeds), logits

    def add_norm(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream with the update added, and its norm for the MLP."""
        x = x + update
        return x, self.post_attention_layernorm(x)


class MtpBlock(nn.Module):
    """One depth of multi-token prediction, built as Megatron's is."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.token_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.state_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.join_proj = Linear(2 * spec.hidden_size, spec.hidden_size)
        self.layer = TransformerBlock(spec, spec.num_layers - 1)
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)

    def forward(self, embedded: Tensor, hidden: Tensor, rope: Rope, batch: ModelInputs) -> BlockOutput:
        joined = self.join_proj(torch.cat([self.token_norm(embedded), self.state_norm(hidden)], 1))
        x, router_logits = self.layer(joined, rope, batch, None)
        return self.norm(x), router_logits


class Decoder(nn.Module):
    """The model, or the pipeline stage of it that has these layers."""

    def __init__(self, spec: ModelSpec, layers: range | None = None) -> None:
        super().__init__()
        self.spec = spec
        layers, ids = layers or range(spec.num_layers), range(spec.vocab_size)
        self.is_first_stage, self.is_last_stage = layers.start == 0, layers.stop == spec.num_layers
        mtp_depth = spec.mtp_depth if self.is_last_stage else 0
        self.has_embedding = self.is_first_stage or mtp_depth > 0
        if self.has_embedding:
            self.embed_tokens = Embedding(spec.hidden_size, ids, spec.padding_id)
        self.layers = nn.ModuleDict({str(index): TransformerBlock(spec, index) for index in layers})
        if self.is_last_stage:
            self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
            self.lm_head = LMHead(spec.hidden_size, ids)
            self.before_head = nn.Identity()  # sequence parallelism hooks its all_gather here
        self.ahead = nn.ModuleList(MtpBlock(spec) for _ in range(mtp_depth))  # checkpoints have them by this name
        self.tie()
        self.selects_early = True
        """Whether the last layer's MLP may run on the targets alone."""
        # Not a buffer: it stays fp32 whatever the weights become.
        self.inv_freq, self.rope_scale = frequencies(spec.rope, spec.head_dim)
        self.mrope_axes = torch.tensor(spec.mrope_axes, dtype=torch.int64, device="cpu")

    def tie(self) -> None:
        """Ties the head to the embedding, if the model does and this stage has both."""
        if self.spec.tied_embeddings and self.has_embedding and self.is_last_stage:
            self.lm_head.weight = self.embed_tokens.weight

    def adopt(self, parameters: dict[str, nn.Parameter]) -> None:
        """Puts these parameters in the place of its own, by name."""
        for name, parameter in parameters.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, parameter)
        self.tie()

    @property
    def blocks(self) -> list[TransformerBlock]:
        """Its layers, with those of multi-token prediction."""
        return [module for module in self.modules() if isinstance(module, TransformerBlock)]

    def forward(self, batch: ModelInputs) -> ModelOutputs:
        x, images = batch.hidden, batch.images
        if x is None:
            x = self.embed_tokens(batch.tokens)
            if torch.is_grad_enabled():  # even a stage with nothing to train must take part in the backward pass
                x.requires_grad_()
            if images:
                x = x.index_copy(0, images.indices, images.values[:, 0])
        # FSDP takes any argument that needs a gradient for a block's own input.
        batch = batch._replace(hidden=None)
        rope, logits, mtp_hidden = self._rope(batch.positions, x.dtype), {}, []
        early = self.selects_early and not (batch.mtp or batch.output_router_logits)
        deepstack = images.values.unbind(1)[1:] if images else ()
        early = early and len(deepstack) < self.spec.num_layers
        for name, layer in self.layers.items():
            is_final = int(name) == self.spec.num_layers - 1
            x, logits[int(name)] = layer(x, rope, batch, batch.target_indices if early and is_final else None)
            if images and int(name) < len(deepstack):
                x = x.index_add(0, images.indices, deepstack[int(name)])
        hidden = x
        if self.is_last_stage:
            x = self.norm(x)
            hidden = self._select(x, None if early else batch.target_indices)
            for depth, (tokens, indices) in enumerate(batch.mtp):
                x, logits[self.spec.num_layers + depth] = self.ahead[depth](self.embed_tokens(tokens), x, rope, batch)
                mtp_hidden.append(self._select(x, indices))
        return ModelOutputs(hidden, mtp_hidden, {layer: each for layer, each in logits.items() if each is not None})

    def _rope(self, positions: Tensor, dtype: torch.dtype) -> Rope:
        """The cosines and sines, as `elementwise.rotate` takes them."""
        self.inv_freq = self.inv_freq.to(positions.device)
        if positions.ndim == 1:
            positions = positions[:, None]
        else:
            self.mrope_axes = self.mrope_axes.to(positions.device)
            positions = positions.index_select(1, self.mrope_axes)
        angles = positions[:, None].float() * self.inv_freq
        return (angles.cos().repeat(1, 1, 2) * self.rope_scale).to(dtype), (angles.sin() * self.rope_scale).to(dtype)

    def _select(self, x: Tensor, indices: Tensor | None) -> Tensor:
        """The hidden states at these indices, after any sequence-parallel all_gather."""
        x = self.before_head(x)
        return x if indices is None else x.index_select(0, indices)
