"""A layer of our decoder, built from its `LayerSpec`."""

import torch
from torch import Tensor, nn

from drivetrain.model.backbone import ModelInputs
from drivetrain.model.dropout import Dropout
from drivetrain.model.layer_specs import DeltaNetSpec, LatentAttentionSpec, MoeSpec
from drivetrain.model.layers import Linear, Mlp, make_norm
from drivetrain.model.mixers.attention import Attention
from drivetrain.model.mixers.deltanet import DeltaNet
from drivetrain.model.mixers.latent import LatentAttention
from drivetrain.model.mixers.mixer import Mixer, Rope
from drivetrain.model.moe import MixtureOfExperts
from drivetrain.model.router import Routing
from drivetrain.model.spec import ModelSpec

BlockOutput = tuple[Tensor, Routing | None]


class TransformerBlock(nn.Module):
    """A pre-norm block. Its two halves around the mixing treat each token alone, so they compile once for any batch."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        """An index beyond the model's layers gives one like the last."""
        super().__init__()
        width, index, own = spec.hidden_size, min(index, spec.num_layers - 1), index
        layer = spec.layers[index]
        self.input_layernorm = make_norm(width, spec.norm)
        mixer: Mixer
        if isinstance(layer.mixer, DeltaNetSpec):
            mixer = DeltaNet(layer.mixer, width, spec.norm, index)
        elif isinstance(layer.mixer, LatentAttentionSpec):
            mixer = LatentAttention(layer.mixer, width, index)
        else:
            mixer = Attention(layer.mixer, width, spec.norm, index)
        self._mixer_name = mixer.name
        self.add_module(mixer.name, mixer)
        self.post_attention_layernorm = make_norm(width, spec.norm)
        self.mlp = MixtureOfExperts(width, layer.mlp) if isinstance(layer.mlp, MoeSpec) else Mlp(width, layer.mlp)
        self.mixer_dropout = Dropout(spec.dropout, f"mixer {own}", width)
        self.mlp_dropout = Dropout(spec.dropout, f"mlp {own}", width)

    @property
    def mixer(self) -> Mixer:
        return getattr(self, self._mixer_name)

    def forward(self, x: Tensor, rope: Rope, batch: ModelInputs, kept: Tensor | None) -> BlockOutput:
        """The output, for the `kept` tokens or for all; and the routing, if the batch asks for it."""
        projected = self.before_mixing(x, batch.dropout_seeds)
        x, mixed, seeds = self.mix(x, projected, rope, batch, kept)
        del projected  # the MLP needs its memory
        x, routing = self.after_mixing(x, mixed, seeds)
        return x, routing if batch.output_routing else None

    def before_mixing(self, x: Tensor, dropout_seeds: Tensor | None) -> tuple[Tensor, ...]:
        """The input norm and the mixer's projections."""
        return self.mixer(self.input_layernorm(x), dropout_seeds)

    def mix(
        self, x: Tensor, projected: tuple[Tensor, ...], rope: Rope, batch: ModelInputs, kept: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The residual stream, the mixed tokens and the dropout seeds, for the `kept` tokens or for all."""
        mixed, seeds = self.mixer.mix(projected, rope, batch), batch.dropout_seeds
        if kept is None:
            return x, mixed, seeds
        return x.index_select(0, kept), mixed.index_select(0, kept), None if seeds is None else seeds[kept]

    def after_mixing(self, x: Tensor, mixed: Tensor, dropout_seeds: Tensor | None) -> BlockOutput:
        """The output projection and the MLP, with their residuals."""
        x, normed = self.before_mlp(x, mixed, dropout_seeds)
        out = self.mlp(normed, dropout_seeds)
        update, routing = out if isinstance(self.mlp, MixtureOfExperts) else (out, None)
        return self.after_mlp(x, update, dropout_seeds), routing

    def before_mlp(self, x: Tensor, mixed: Tensor, dropout_seeds: Tensor | None) -> tuple[Tensor, Tensor]:
        """The residual stream with the mixer's output added, and the MLP's input."""
        return self.add_norm(x, self.mixer_dropout(self.mixer.output(mixed, dropout_seeds), dropout_seeds))

    def after_mlp(self, x: Tensor, update: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """The residual stream with the MLP's output added."""
        return x + self.mlp_dropout(update, dropout_seeds)

    def add_norm(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream with the update added, and its norm for the MLP."""
        x = x + update
        return x, self.post_attention_layernorm(x)


class MtpBlock(nn.Module):
    """One depth of multi-token prediction, built as Megatron's is."""

    def __init__(self, spec: ModelSpec, depth: int) -> None:
        super().__init__()
        self.token_norm = make_norm(spec.hidden_size, spec.norm)
        self.state_norm = make_norm(spec.hidden_size, spec.norm)
        self.join_proj = Linear(2 * spec.hidden_size, spec.hidden_size)
        self.layer = TransformerBlock(spec, spec.num_layers + depth)
        self.norm = make_norm(spec.hidden_size, spec.norm)

    def forward(self, embedded: Tensor, hidden: Tensor, rope: Rope, batch: ModelInputs) -> BlockOutput:
        x, routing = self.layer(self.join(embedded, hidden), rope, batch, None)
        return self.norm(x), routing

    def join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        """The layer's input, from the later tokens' embeddings and the states of the depth before."""
        return self.join_proj(torch.cat([self.token_norm(embedded), self.state_norm(hidden)], 1))
