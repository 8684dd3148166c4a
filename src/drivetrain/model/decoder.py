"""Our own `Backbone`: one decoder-only transformer for all of our families.

Its modules are named as in Hugging Face checkpoints, apart from the fused matrices.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from drivetrain.model.backbone import ModelInputs, ModelOutputs
from drivetrain.model.block import MtpBlock, TransformerBlock
from drivetrain.model.dropout import Dropout
from drivetrain.model.head import LMHead, ScoreHead
from drivetrain.model.layers import Embedding, PositionEmbedding, make_norm
from drivetrain.model.mixers.mixer import Rope
from drivetrain.model.rope import frequencies
from drivetrain.model.router import EXPERT_BIAS, Router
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
        x, images = batch.hidden, batch.images
        if x is None:
            x = self.embed_tokens(batch.tokens)
            if torch.is_grad_enabled():  # even a stage with nothing to train must take part in the backward pass
                x.requires_grad_()
            if images:
                x = x.index_copy(0, images.indices, images.values[:, 0])
            if self.embed_positions is not None:
                x = x + self.embed_positions(batch.positions)
            x = self.embed_dropout(x, batch.dropout_seeds)
        # FSDP takes any argument that needs a gradient for a block's own input.
        batch = batch._replace(hidden=None)
        rope, routing, mtp_hidden = self._rope(batch.positions, x.dtype), {}, []
        early = self.selects_early and not (batch.mtp or batch.output_routing)
        deepstack = images.values.unbind(1)[1:] if images else ()
        early = early and len(deepstack) < self.spec.num_layers
        for name, layer in self.layers.items():
            is_final = int(name) == self.spec.num_layers - 1
            x, routing[int(name)] = layer(x, rope, batch, batch.target_indices if early and is_final else None)
            if images and int(name) < len(deepstack):
                x = x.index_add(0, images.indices, deepstack[int(name)])
        hidden = x
        if self.is_last_stage:
            x = self.norm(x)
            hidden = self._select(x, None if early else batch.target_indices)
            for depth, (tokens, indices) in enumerate(batch.mtp):
                x, routing[self.spec.num_layers + depth] = self.ahead[depth](self.embed_tokens(tokens), x, rope, batch)
                mtp_hidden.append(self._select(x, indices))
        return ModelOutputs(hidden, mtp_hidden, {layer: each for layer, each in routing.items() if each is not None})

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
