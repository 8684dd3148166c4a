"""The forward pass over a pack of prompts, and what it leaves for decoding."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.packing import pack, to_device
from drivetrain.generation.inference_model import InferenceModel
from drivetrain.generation.request import Request
from drivetrain.model.attention import NO_EXTRAS, AttentionExtras, PackedAttention
from drivetrain.model.recurrence import PackedRecurrence


@dataclass(frozen=True)
class Prefilled:
    """What all samples of a prompt start from."""

    request: int
    pack_entries: Tensor  # the whole pack's keys and values: [layers, 2, tokens, kv_heads, head_dim]
    rows: Tensor  # this prompt's tokens among them
    last: int  # its last token
    hidden: Tensor  # [1, width], after that
    shift: int = 0  # from the index of a token after the images to its position
    states: dict[int, list[Tensor]] = field(default_factory=dict)  # by DeltaNet layer, what the prompt leaves there
    own: int = 0  # of its last tokens, those that are one reply's earlier turns, and no part of the request's prompt

    def entries(self, tokens: slice = slice(None)) -> Tensor:
        """Some of this prompt's keys and values: [layers, 2, tokens, kv_heads, head_dim]."""
        return self.pack_entries.index_select(2, self.rows[tokens])


@dataclass(frozen=True)
class Paused:
    """What a reply keeps outside the cache while it waits for its tools."""

    entries: Tensor  # [layers, 2, tokens, kv_heads, head_dim]
    states: dict[int, list[Tensor]]


def prefill(model: InferenceModel, requests: dict[int, Request]) -> list[Prefilled]:
    """Computes the keys, values and last hidden state of some prompts, given by the index of their request.

    They run as a training batch whose only targets follow the prompts, so a common system prompt is computed once.
    """
    examples = [Example((TokenSequence.completing(each.prompt, [0], each.images),)) for each in requests.values()]
    batch, spec = pack(examples, model.device), model.spec
    attention = PackedAttention(batch.layout, spec, model.device)
    recur = PackedRecurrence(batch.layout, spec, model.device, keep=True) if spec.deltanet else None
    size = (len(model.places), model.entry[0], len(batch.tokens), *model.entry[1:])
    entries = torch.empty(size, dtype=model.dtype, device=model.device)

    def recording(layer: int, q: Tensor, k: Tensor, v: Tensor, extras: AttentionExtras = NO_EXTRAS) -> Tensor:
        for part, kept in enumerate((k, v) if extras.latent is None else (extras.latent,)):
            entries[model.places[layer], part] = kept
        return attention(layer, q, k, v, extras)

    hidden = model(batch.tokens, batch.positions, recording, batch.target_indices, batch.layout.images, recur).split(1)
    visible = batch.layout.visible()
    rows = [to_device(visible[leaf], model.device) for leaf in batch.layout.leaves]
    ends = recur.ends if recur else {}
    states = [{layer: [end[at] for end in both] for layer, both in ends.items()} for at in range(len(requests))]
    each = zip(requests.items(), rows, hidden, states, strict=True)
    return [
        Prefilled(index, entries, own, request.prompt[-1], state, request.shift, left)
        for (index, request), own, state, left in each
    ]
