"""Our own `Backbone`: one decoder-only transformer for all of our families.

Its modules are named as in Hugging Face checkpoints, apart from the fused matrices.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from drivetrain.model.backbone import ImageFeatures, ModelInputs, ModelOutputs
from drivetrain.model.block import MtpBlock, TransformerBlock
from drivetrain.model.dropout import Dropout
from drivetrain.model.head import LMHead, ScoreHead
from drivetrain.model.layers import Embedding, PositionEmbedding, make_norm
from drivetrain.model.mixers.mixer import Rope
from drivetrain.model.rope import frequencies
from drivetrain.model.router import EXPERT_BIAS, Router, Routing
from drivetrain.model.spec import ModelSpec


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
        if self.is_first_stage:
            positions = spec.context_length
            self.embed_positions = PositionEmbedding(spec.hidden_size, positions) if spec.learned_positions else None
            self.embed_dropout = Dropout(spec.dropout, "embedding", spec.hidden_size)
        self.layers = nn.ModuleDict({str(index): TransformerBlock(spec, index) for index in layers})
        if self.is_last_stage:
            self.norm = make_norm(spec.hidden_size, spec.norm)
            if spec.num_labels:
                self.score = ScoreHead(spec.hidden_size, spec.num_labels)
            else:
                self.lm_head = LMHead(spec.hidden_size, ids)
            self.before_head = nn.Identity()  # sequence parallelism hooks its all_gather here
        self.ahead = nn.ModuleList(
            MtpBlock(spec, depth) for depth in range(mtp_depth)
        )  # checkpoints have them by this name
        self.tie()
        self.selects_early = True
        """Whether the last layer's MLP may run on the targets alone."""
        # Not a buffer: it stays fp32 whatever the weights become.
        self.inv_freq, self.rope_scale = frequencies(spec.rope, spec.rotary_dim)
        self.mrope_axes = torch.tensor(spec.mrope_axes, dtype=torch.int64, device="cpu")

    def tie(self) -> None:
        """Ties the head to the embedding, if the model does and this stage has both."""
        if self.spec.tied_embeddings and self.has_embedding and self.is_last_stage:
            self.lm_head.weight = self.embed_tokens.weight

    def adopt(self, parameters: Mapping[str, Tensor]) -> None:
        """Puts these parameters in the place of its own, by name."""
        for name, parameter in parameters.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, parameter)
        self.tie()

    @property
    def expert_biases(self) -> dict[str, Tensor]:
        """The routers' expert biases, which are no parameters, by name."""
        routers = ((name, module) for name, module in self.named_modules() if isinstance(module, Router))
        found = {f"{name}.{EXPERT_BIAS}": router.e_score_correction_bias for name, router in routers}
        return {name: bias for name, bias in found.items() if bias is not None}

    @property
    def blocks(self) -> list[TransformerBlock]:
        """Its layers, with those of multi-token prediction."""
        return [module for module in self.modules() if isinstance(module, TransformerBlock)]

    def forward(self, batch: ModelInputs) -> ModelOutputs:
        x = self.embed(batch)
        # FSDP takes any argument that needs a gradient for a block's own input.
        batch = batch._replace(hidden=None)
        rope, routing = self.rope(batch.positions, x.dtype), {}
        for name, layer in self.layers.items():
            index = int(name)
            x, routing[index] = layer(x, rope, batch, self.kept_by(index, batch))
            x = add_deepstack(x, batch.images, index)
        by_depth = [self.norm(x) if self.is_last_stage else x]
        for depth, (tokens, _) in enumerate(batch.mtp if self.is_last_stage else ()):
            embedded = self.embed_tokens(tokens)
            x, routing[self.spec.num_layers + depth] = self.ahead[depth](embedded, by_depth[-1], rope, batch)
            by_depth.append(x)
        return self.outputs(by_depth, routing, batch)

    def embed(self, batch: ModelInputs) -> Tensor:
        """The first layer's input: the embedded tokens and images, or the previous stage's output."""
        if batch.hidden is not None:
            return batch.hidden
        x = self.embed_tokens(batch.tokens)
        if torch.is_grad_enabled():  # even a stage with nothing to train must take part in the backward pass
            x.requires_grad_()
        if batch.images:
            x = x.index_copy(0, batch.images.indices, batch.images.values[:, 0])
        if self.embed_positions is not None:
            x = x + self.embed_positions(batch.positions)
        return self.embed_dropout(x, batch.dropout_seeds)

    def kept_by(self, layer: int, batch: ModelInputs) -> Tensor | None:
        """The tokens that a layer's MLP runs on, or None for all. The last layer may keep only the targets."""
        if layer < self.spec.num_layers - 1 or not self.selects_early or batch.mtp or batch.output_routing:
            return None
        return None if batch.images and layer + 1 < batch.images.values.shape[1] else batch.target_indices

    def outputs(self, by_depth: list[Tensor], routing: dict[int, Routing | None], batch: ModelInputs) -> ModelOutputs:
        """The stage's outputs, from its last states and then those of each depth of multi-token prediction."""
        routed = {layer: each for layer, each in routing.items() if each is not None}
        if not self.is_last_stage:
            return ModelOutputs(by_depth[0], [], routed)
        is_selected = self.kept_by(self.spec.num_layers - 1, batch) is not None
        indices = [None if is_selected else batch.target_indices, *(each.target_indices for each in batch.mtp)]
        hidden, *mtp_hidden = (self._select(*each) for each in zip(by_depth, indices, strict=True))
        return ModelOutputs(hidden, mtp_hidden, routed)

    def rope(self, positions: Tensor, dtype: torch.dtype) -> Rope:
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


def add_deepstack(x: Tensor, images: ImageFeatures | None, layer: int) -> Tensor:
    """A layer's output, with any features that the images have for that layer added."""
    if not images or layer + 1 >= images.values.shape[1]:
        return x
    return x.index_add(0, images.indices, images.values[:, layer + 1])
