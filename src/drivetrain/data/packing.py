"""Sequence packing: examples end to end in one flat batch, without padding."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.images.image import PlacedImage
from drivetrain.data.prefixes import Segment, share_prefixes
from drivetrain.seeds import random_bits


@dataclass(frozen=True)
class PackingLayout:
    """Where each segment lies in a batch. It stays on the host."""

    segments: list[Segment]
    leaves: list[int]  # each sequence's last segment, in the order given
    offsets: list[int]  # the index of each segment's first token, and then the total
    target_indices: np.ndarray  # as in the batch
    sequences: list[TokenSequence] = field(default_factory=list)  # in the order of the leaves

    @cached_property
    def images(self) -> list[PlacedImage]:
        """The images at their places in the batch. One in a shared prefix comes once."""
        found: dict[tuple[int, int], PlacedImage] = {}
        visible = self.visible() if any(sequence.images for sequence in self.sequences) else []
        for sequence, leaf in zip(self.sequences, self.leaves, strict=True):
            for placed in sequence.images:
                if placed.span.stop <= len(visible[leaf]):  # or it comes after the last target
                    at = visible[leaf][placed.at]
                    found[at[0], at[-1]] = replace(placed, at=at)
        return [found[key] for key in sorted(found)]

    def visible(self) -> list[np.ndarray]:
        """For each segment, the indices of the tokens that it attends to: its ancestors', and then its own."""
        indices: list[np.ndarray] = []
        for index, segment in enumerate(self.segments):
            own = np.arange(self.offsets[index], self.offsets[index + 1])
            indices.append(own if segment.parent is None else np.concatenate([indices[segment.parent], own]))
        return indices

    def mtp_inputs(self, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """The inputs of one MTP depth: the token that far after each, or 0; and the targets that it can predict."""
        assert all(segment.parent is None for segment in self.segments), "what follows a shared prefix differs"
        later = [np.pad(segment.tokens, (0, depth))[depth:] for segment in self.segments]
        starts = np.array(self.offsets)[np.searchsorted(self.offsets, self.target_indices, side="right") - 1]
        return _joined(later), np.flatnonzero(self.target_indices - starts >= depth)

    def dropout_seeds(self, seed: int) -> np.ndarray:
        """An odd int32 seed for each token, hashed from it and those before it, so prefix sharing changes none."""
        sums: list[np.ndarray] = []
        for segment in self.segments:
            before = np.uint64(0) if segment.parent is None else sums[segment.parent][-1]
            places = (segment.position + np.arange(len(segment.tokens)) << 32) + segment.tokens
            sums.append(random_bits(seed, places).cumsum() + before)
        return np.concatenate(sums).astype(np.int32) | 1


@dataclass(frozen=True)
class PackedBatch:
    """A packed microbatch. Targets come in the order of the examples and their sequences, wherever their tokens lie."""

    layout: PackingLayout
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], or [tokens, 3] if an image needs M-RoPE
    target_indices: Tensor  # [targets]: the token that predicts each target
    labels: Tensor  # [targets]
    replies: Tensor  # [targets]: the reply that each belongs to, counted over the batch
    reply_sizes: Tensor  # [replies]
    columns: dict[str, Tensor]  # the examples', end to end
    num_examples: int

    def sum_by_reply(self, values: Tensor) -> Tensor:
        """Sums a value for each target over each reply. A pair has two replies, the chosen one first."""
        return values.new_zeros(len(self.reply_sizes)).index_add(0, self.replies, values)


def pack(examples: list[Example], device: torch.device, multiple: int = 1) -> PackedBatch:
    """Packs examples into a batch on the device, with shared prefixes stored once.

    Filler tokens make the length a multiple of `multiple`, and never zero: a rank with no work still takes part.
    """
    sequences = [sequence for example in examples for sequence in example.sequences]
    target_positions = [sequence.target_positions for sequence in sequences]
    segments, leaves = share_prefixes([sequence.outline for sequence in sequences])
    filler = -sum(len(segment.tokens) for segment in segments) % multiple if segments else multiple
    if filler:
        segments.append(Segment(np.zeros(filler, np.int32), 0, None))
    offsets = [0, *accumulate(len(segment.tokens) for segment in segments)]

    reply_sizes: list[int] = []
    replies: list[int] = []
    for example in examples:
        replies += [len(reply_sizes) + sequence.reply for sequence in example.sequences]
        reply_sizes += example.reply_sizes

    def join(arrays: list[np.ndarray]) -> Tensor:
        return to_device(_joined(arrays), device)

    positions = [segment.position + np.arange(len(segment.tokens)) for segment in segments]
    for sequence, leaf in zip(sequences, leaves, strict=True):
        if sequence.positions is not None:
            positions[leaf] = sequence.positions[: len(positions[leaf])]
    shifts = [offsets[leaf] - segments[leaf].position for leaf in leaves]
    target_indices = _joined([at + shift for at, shift in zip(target_positions, shifts, strict=True)])
    names = examples[0].columns if examples else ()
    columns = {name: torch.cat([example.columns[name] for example in examples]) for name in names}
    layout = PackingLayout(segments, leaves, offsets, target_indices, sequences)
    return PackedBatch(
        layout=layout,
        tokens=join([segment.tokens for segment in segments]),
        positions=to_device(_with_mrope(_joined(positions), layout), device),
        target_indices=to_device(target_indices, device),
        labels=join([sequence.targets[at] for sequence, at in zip(sequences, target_positions, strict=True)]),
        replies=join([np.array(replies, np.int64).repeat([len(at) for at in target_positions])]),
        reply_sizes=join([np.array(reply_sizes, np.int64)]),
        columns={name: column.to(device, non_blocking=True) for name, column in columns.items()},
        num_examples=len(examples),
    )


def _with_mrope(positions: np.ndarray, layout: PackingLayout) -> np.ndarray:
    """The positions with three axes, if any image is placed by rows and columns."""
    if not any(placed.grid for placed in layout.images):
        return positions
    positions, visible = positions[:, None].repeat(3, 1), layout.visible()
    for sequence, leaf in zip(layout.sequences, layout.leaves, strict=True):
        if sequence.images:
            positions[visible[leaf]] = sequence.mrope_positions()[: len(visible[leaf])]
    return positions


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *arrays], dtype=np.int64)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies through pinned memory, so that the host need not wait for the work queued on a GPU."""
    tensor = torch.from_numpy(array)
    if device.type in ("cpu", "meta"):
        return tensor
    has_streams = hasattr(getattr(torch, device.type), "Stream")
    return tensor.pin_memory().to(device, non_blocking=True) if has_streams else tensor.to(device)
