"""The model as decoding uses it: this rank's stages with the working weights, and all of decoding's collectives.

The ranks of a pipeline and of a tensor group serve the same requests, and each learns every token from the one rank
that draws it, so their schedulers make the same decisions. The ranks of an expert group serve different requests. They
stay in step by saying before every pass whether they have work, and by running idle passes until none has.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drivetrain.config.sections import SamplingConfig
from drivetrain.data.images.image import PlacedImage
from drivetrain.data.packing import pack, to_device
from drivetrain.generation.prepacked import pack_matrices, packs_weights
from drivetrain.kernels.devices import replays_graphs, widest_float
from drivetrain.kernels.sampling import sample
from drivetrain.model.attention import AttentionFn, PackedAttention
from drivetrain.model.backbone import ImageFeatures, ModelInputs
from drivetrain.model.decoder import Decoder
from drivetrain.model.layer_specs import DeltaNetSpec, LatentAttentionSpec
from drivetrain.model.layers import Linear
from drivetrain.model.moe import has_grouped_matmul
from drivetrain.model.recurrence import PackedRecurrence, RecurrenceFn
from drivetrain.model.transformers_backbone.backbone import TransformersBackbone
from drivetrain.parallel.dims import head_share
from drivetrain.parallel.tensor import joined_logits
from drivetrain.parallel.weights import ParallelModel


@dataclass(frozen=True)
class StaticDecoding:
    """How a transformers model decodes if our KV caches cannot serve it."""

    attention: str
    left_padded: bool  # otherwise a batch has prompts of one length
    cached: bool  # otherwise each token takes a pass over all before it

    def describe(self) -> str:
        batches = "static batches" if self.left_padded else "static batches of equally long prompts"
        return f"{batches} {'in its own cache' if self.cached else 'with no cache, which is slow'}"


class InferenceModel:
    """This rank's part of a model, prepared for decoding. It is valid until the weights change."""

    def __init__(
        self,
        weights: ParallelModel,
        kernels: Collection[str],
        consume: bool = False,
        static: StaticDecoding | None = None,
    ) -> None:
        """With `consume`, the weights give up each matrix that this has its own form of."""
        self.spec, self.mesh, self.stages = weights.spec, weights.mesh, weights.decoding_stages()
        self.device, self.dtype = self.mesh.device, weights.dtype
        self.static, self.encoder = static, weights.encoder
        ours = [stage for stage in self.stages if isinstance(stage, Decoder)]
        layers = [int(index) for stage in ours for index in stage.layers] or range(self.spec.num_layers)
        mixers = {layer: self.spec.layers[layer].mixer for layer in layers}
        attending = [layer for layer, mixer in mixers.items() if not isinstance(mixer, DeltaNetSpec)]
        self.places = {layer: place for place, layer in enumerate(attending)}
        """Where a KV cache keeps each of this rank's attention layers."""
        attention, tp = self.spec.attention, self.mesh.tp_group
        share = head_share(attention, tp.size, tp.rank)
        self.heads = len(share.heads)
        self.entry = 2, len(share.kv_heads), attention.head_dim
        """A token's shape in a layer's cache: keys and values, or one latent vector as both; heads; and width."""
        if isinstance(attention, LatentAttentionSpec):
            self.entry = 1, 1, attention.kv_rank + attention.rotary_dim
        self.state_bytes = 4 * sum(mixer.cost(self.spec.hidden_size, tp.size).state for mixer in mixers.values())
        """The size of one reply's recurrent states."""
        self.fuses_attention = self.entry[0] == 2 and not attention.sinks
        """Whether the decoding kernels can do its attention."""
        self.paged = "triton_paged_attention" in kernels and self.fuses_attention and not (static or self.spec.deltanet)
        self.packed = bool(ours) and packs_weights(self.device, self.dtype)
        self.uses_graphs = bool(ours) and self.paged and "triton_sampler" in kernels and self._can_capture()
        for stage, original in zip(self.stages, weights.stages, strict=True):
            if self.packed:
                pack_matrices(stage, original if consume else None)
            if static and isinstance(stage, TransformersBackbone) and self.spec.transformers:
                stage.configure(
                    replace(self.spec, transformers=replace(self.spec.transformers, attention=static.attention))
                )

    @property
    def bytes_per_token(self) -> int:
        """The size of one token's keys and values in this rank's KV cache."""
        return max(1, len(self.places) * math.prod(self.entry) * self.dtype.itemsize)

    def describe(self) -> str:
        """The optimisations in use, each after a comma, to end a line of the log."""
        features = {"pre-packed weights": self.packed, "a paged KV cache": self.paged, "CUDA graphs": self.uses_graphs}
        features |= {self.static.describe(): True} if self.static else {}
        return "".join(f", {name}" for name, used in features.items() if used)

    def encode(self, images: Sequence[PlacedImage]) -> ImageFeatures | None:
        """The images' features, on a rank that has the tower."""
        return self.encoder(images) if self.encoder else None

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        rows: Tensor | None = None,
        images: Sequence[PlacedImage] = (),
        recur: RecurrenceFn | None = None,
    ) -> Tensor:
        """The final hidden states of a prefill's `rows`, or of all of a step's. Without the head they have no width."""
        self._anyone_works(True)
        return self._pass(
            ModelInputs(tokens, positions, attend, rows, images=self.encode(images), recur=recur, is_step=rows is None)
        )

    def place_draws(self, draws: np.ndarray) -> Tensor:
        """Uniform draws on the device, in the widest type that it has."""
        return to_device(draws if widest_float(self.device) == torch.float64 else draws.astype(np.float32), self.device)

    def sample_tokens(self, hidden: Tensor, draws: Tensor, settings: SamplingConfig) -> Tensor:
        """[2, rows] in the widest type, on every rank: the token that each row draws, and its log-probability."""
        mesh, last = self.mesh, self.stages[-1]
        chosen = torch.zeros(2, len(hidden), dtype=widest_float(self.device), device=self.device)
        if last.is_last_stage:
            if (logits := joined_logits(last.lm_head.logits(hidden), self.spec.vocab_size, mesh.tp_group)) is not None:
                chosen[0], chosen[1] = sample(logits, draws, settings)
            mesh.tp_group.all_reduce(chosen)
        return mesh.pp_group.all_reduce(chosen)

    def serve_others(self) -> None:
        """Runs idle passes for as long as another rank needs this one's experts. Call it after the last pass."""
        filler = torch.zeros(1, dtype=torch.long, device=self.device)
        layout, spec = pack([], self.device).layout, self.spec
        recur = PackedRecurrence(layout, spec, self.device) if spec.deltanet else None
        while self._anyone_works(False):
            self._pass(ModelInputs(filler, filler, PackedAttention(layout, spec, self.device), recur=recur))

    def _can_capture(self) -> bool:
        """Whether a step can be captured as a graph, which may read no tensor's value."""
        dims = self.mesh.dims
        stacks = [module for module in self.stages[0].modules() if isinstance(module, Linear) and module.experts]
        if dims.tp * dims.pp * dims.ep > 1 or not replays_graphs(self.device, bool(stacks)):
            return False
        return all(has_grouped_matmul(stack.sides, self.device, self.dtype) for stack in stacks)

    def _anyone_works(self, working: bool) -> bool:
        """Whether any rank of the expert group has a pass to run. It is a collective."""
        experts = self.mesh.ep_group
        return bool(experts.all_reduce(torch.tensor([float(working)]))) if experts.size > 1 else working

    def _pass(self, batch: ModelInputs) -> Tensor:
        pipeline, tokens, rows = self.mesh.pp_group, batch.tokens, batch.target_indices
        for stage in self.stages:
            if not stage.is_first_stage:
                states = torch.empty(len(tokens), self.spec.hidden_size, dtype=self.dtype, device=self.device)
                batch = batch._replace(hidden=pipeline.recv(states, (pipeline.rank - 1) % pipeline.size), images=None)
            x = stage(batch).hidden
            if stage.is_last_stage:
                return x
            pipeline.send(x, (pipeline.rank + 1) % pipeline.size)
        return tokens.new_empty(len(tokens if rows is None else rows), 0, dtype=self.dtype)
