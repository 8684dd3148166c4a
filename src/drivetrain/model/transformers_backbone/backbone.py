"""The `Backbone` around a transformers model. The model's own forward pass runs, as far as its head."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from drivetrain.config.lora import LoraConfig
from drivetrain.data.packing import PackingLayout, to_device
from drivetrain.model.backbone import ImageFeatures, ModelInputs, ModelOutputs
from drivetrain.model.head import LMHead, ScoreHead
from drivetrain.model.lora import ReplicatedWeight
from drivetrain.model.spec import PACKED, ModelSpec
from drivetrain.model.transformers_backbone import attention, build, hooks
from drivetrain.model.transformers_backbone.head import OwnScoreHead, head_of, tie_gradients
from drivetrain.model.transformers_backbone.norms import fuse_norms


class RowInputs(NamedTuple):
    """A batch as transformers takes it: [rows, length]."""

    tokens: Tensor
    mask: Tensor | None  # 0 for padding. In decoding it covers the cached tokens too
    positions: Tensor | None  # [rows, length], or with three axes after those; None leaves the count to the model
    lengths: np.ndarray | None  # that of the whole sequence that each token is in
    images: ImageFeatures | None = None  # with indices into the flattened tokens
    dropout_seeds: Tensor | None = None


class _HeadReached(Exception):
    """Ends the model's forward pass where its head would begin."""


class TransformersBackbone(nn.Module):
    """A transformers model without its tower, on the meta device until it adopts its weights. It is one stage."""

    is_first_stage = is_last_stage = True

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, lora: LoraConfig | None, device: torch.device, tower: bool = False
    ) -> None:
        """`device` is where it will run. With `tower`, it keeps the whole model."""
        super().__init__()
        self.causal_lm = model = build.build(build.current_config(spec), dtype)
        self._names, self._state = build.canonical_names(model), hooks.PassState()
        self._blocks = list(build.find_blocks(model, build.language_model(model)).values())
        self._keywords = inspect.signature(model.forward).parameters.keys()
        self.own_attention: str = model.config._attn_implementation
        """The attention that transformers would give it."""
        self.attention_calls: list[attention.AttentionCall] = []
        """Those of the last packed pass."""
        if not tower:
            build.unregister(model, build.split_parts(model)[1])
        hooks.add_input_hooks(model, spec, self._state)
        fuse_norms(model, self._state)
        if lora and lora.rank:
            with torch.device("meta"):
                hooks.add_lora(model, spec, lora, self._state, device)
        elif spec.tied_embeddings and device.type == "cpu":  # a GPU would wait for the host to add a sparse gradient
            tie_gradients(model.get_input_embeddings(), model.get_output_embeddings())
        if spec.num_labels:
            self.score: ScoreHead = OwnScoreHead(model.score)
        self.configure(spec)

    def configure(self, spec: ModelSpec) -> None:
        """Takes the attention and the head that the spec names."""
        assert spec.transformers
        self.spec, head = (
            spec,
            head_of(self.causal_lm.get_output_embeddings(), spec.transformers.logits, spec.vocab_size),
        )
        head.chunk_logits = getattr(self, "lm_head", head).chunk_logits
        self.lm_head: LMHead = head
        attention.register()
        for module in (self.causal_lm, *build.language_model(self.causal_lm).modules()):
            config: Any = getattr(module, "config", None)
            if hasattr(config, "_attn_implementation_internal"):  # `set_attn_implementation` would set a tower's too
                config._attn_implementation_internal = spec.transformers.attention

    @property
    def blocks(self) -> list[nn.Module]:
        return self._blocks

    def adopt(self, parameters: dict[str, nn.Parameter]) -> None:
        build.adopt(self, parameters)

    def canonical_name(self, name: str) -> str:
        """That of one of its parameters, or of a buffer that is stored."""
        if isinstance(owner := self.get_submodule(name.rpartition(".")[0]), ReplicatedWeight):
            return owner.name
        name = name.removeprefix("causal_lm.")
        return self._names.get(name) or name.replace(".adapter.", ".")

    def merge_tables(self) -> None:
        """Merges any adapters into the embedding and the head once, for decoding, and not again for each token."""
        tables = self.causal_lm.get_input_embeddings(), self.causal_lm.get_output_embeddings()
        for table in (table for table in tables if hasattr(table, "adapter")):
            table.weight = nn.Parameter(table.adapter.added_to(table.weight, range(len(table.weight))), False)
            table.adapter.enabled = False

    def forward(self, batch: ModelInputs) -> ModelOutputs:
        if not self.spec.packs:
            assert batch.layout
            rows, places = _padded(batch, batch.layout)
            wanted = places if batch.target_indices is None else places[batch.target_indices]
            return ModelOutputs(self._states(rows).index_select(0, wanted), [], {})
        with attention.attending(batch.attend, self.spec) as current:
            states = self._states(_packed(batch))
        self.attention_calls = current.calls.copy()
        return ModelOutputs(
            states if batch.target_indices is None else states.index_select(0, batch.target_indices), [], {}
        )

    def decode(self, rows: RowInputs, cache: Any, use_cache: bool) -> tuple[Tensor, Any]:
        """The logits after each row's last token, and the model's own cache."""
        options = {"cache": cache} if use_cache else {}
        options |= {"logits_to_keep": 1} if "logits_to_keep" in self._keywords else {}
        out = self._call(rows, use_cache=use_cache, **options)
        return out.logits[:, -1], out["cache"] if use_cache else None

    def plain(self, **inputs: Tensor) -> Tensor:
        """Its own forward pass's logits, or a classifier's final states, with nothing added but any adapters."""
        self._state.lengths = self._state.dropout_seeds = self._state.images = None
        self._state.plain = True
        forward = partial(self.causal_lm, **inputs, use_cache=False)
        return self._head_input(forward) if self.spec.num_labels else forward().logits

    def _states(self, rows: RowInputs) -> Tensor:
        """[tokens, width]: what the head would get; or, if the head cannot be skipped, the logits."""
        assert self.spec.transformers
        if not self.spec.transformers.logits:
            return self._call(rows, use_cache=False).logits.flatten(0, 1)
        return self._head_input(partial(self._call, rows, use_cache=False)).reshape(rows.tokens.numel(), -1)

    def _head_input(self, forward: Callable[[], Any]) -> Tensor:
        """Runs a forward pass as far as the head."""
        reached: list[Tensor] = []

        def stop(head: nn.Module, inputs: tuple[Tensor]) -> None:
            reached.append(inputs[0])
            raise _HeadReached

        with self.causal_lm.get_output_embeddings().register_forward_pre_hook(stop), suppress(_HeadReached):
            forward()
        return reached.pop()

    def _call(self, rows: RowInputs, **options: Any) -> Any:
        assert self.spec.transformers
        state, positions = self._state, rows.positions
        state.lengths, state.dropout_seeds, state.images = rows.lengths, rows.dropout_seeds, rows.images
        state.plain = False
        if self.spec.vision and self.spec.vision.mrope and positions is None:  # or it would use an earlier batch's
            positions = torch.arange(rows.tokens.shape[1], device=rows.tokens.device).expand_as(rows.tokens)
        if positions is not None and ("position_ids" in self._keywords or self.spec.packs):
            options["position_ids"] = positions if positions.ndim == 2 else positions.permute(2, 0, 1)
        if rows.images and self.spec.transformers.attention != PACKED:  # its mask may let an image see itself
            kinds = torch.zeros_like(rows.tokens).flatten().index_fill(0, rows.images.indices, 1).view_as(rows.tokens)
            options |= {name: kinds for name in ("token_type_ids", "mm_token_type_ids") if name in self._keywords}
        try:
            return self.causal_lm(input_ids=rows.tokens, attention_mask=rows.mask, **options)
        finally:
            state.images = None


def _packed(batch: ModelInputs) -> RowInputs:
    """The whole batch as one row. With a mask given, transformers does not look for the sequences' ends itself."""
    tokens, seeds = batch.tokens[None], None if batch.dropout_seeds is None else batch.dropout_seeds[None]
    lengths = _lengths(batch.layout)[None] if batch.layout else None
    return RowInputs(tokens, torch.ones_like(tokens), batch.positions[None], lengths, batch.images, seeds)


def _padded(batch: ModelInputs, layout: PackingLayout) -> tuple[RowInputs, Tensor]:
    """A row for each sequence, padded on the right; and each of the batch's tokens' places among all of theirs.

    The causal mask hides that padding already. A mask for it would cost the fused attention, and some layers expect
    one only on the left.
    """
    assert all(segment.parent is None for segment in layout.segments)
    sizes, device = np.diff(layout.offsets), batch.tokens.device
    columns = np.arange(max(sizes.max(), 2))  # some layers take a single token for a step of decoding
    real = columns < sizes[:, None]
    taken = np.array(layout.offsets[:-1])[:, None] + np.minimum(columns, sizes[:, None] - 1)
    index, places = to_device(taken, device), to_device(np.flatnonzero(real), device)
    given = [sequence.positions for sequence in layout.sequences if sequence.positions is not None]
    counted = batch.positions.ndim == 1 and all(np.array_equal(each, np.arange(len(each))) for each in given)
    rows = RowInputs(
        tokens=batch.tokens[index],
        mask=torch.ones_like(index),
        positions=None if counted else batch.positions[index],
        lengths=_lengths(layout)[taken],
        images=batch.images and ImageFeatures(places[batch.images.indices], batch.images.values),
        dropout_seeds=None if batch.dropout_seeds is None else batch.dropout_seeds[index],
    )
    return rows, places


def _lengths(layout: PackingLayout) -> np.ndarray:
    """For each token, the length of the whole sequence that it is in; 0 in a shared prefix."""
    lengths = np.zeros(len(layout.segments), np.int64)
    lengths[layout.leaves] = [len(sequence.tokens) for sequence in layout.sequences]
    return lengths.repeat(np.diff(layout.offsets))
