"""The unit of training: a conversation, a pair or a document, as token sequences with targets."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from drivetrain.data.images.image import PlacedImage
from drivetrain.data.prefixes import Outline, share_prefixes

NO_TARGET = -1


@dataclass(frozen=True, eq=False, slots=True)
class TokenSequence:
    """A sequence of tokens that attend to one another, with a target for some of its positions."""

    tokens: np.ndarray  # [length]
    targets: np.ndarray  # [length]: the id to predict at each position, or NO_TARGET
    reply: int = 0  # which of its example's replies this is part of; in a pair, 0 is chosen and 1 is rejected
    positions: np.ndarray | None = None  # by default they count from 0; a sequence with its own shares no prefix
    images: tuple[PlacedImage, ...] = ()

    @classmethod
    def completing(
        cls, prompt: list[int], completion: list[int], images: tuple[PlacedImage, ...] = ()
    ) -> "TokenSequence":
        """A sequence whose targets are the completion's tokens, apart from any within an image."""
        tokens = np.array(prompt + completion, np.int32)
        targets = np.full_like(tokens, NO_TARGET)
        first = max(len(prompt), 1)
        targets[first - 1 : -1] = tokens[first:]
        for placed in images:
            targets[max(placed.span.start - 1, 0) : placed.span.stop - 1] = NO_TARGET
        return cls(tokens, targets, images=images)

    @classmethod
    def scored(cls, tokens: np.ndarray, reply: int = 0) -> "TokenSequence":
        """A sequence whose one target is a classifier's first label, at its last token."""
        targets = np.full_like(tokens, NO_TARGET)
        targets[-1] = 0
        return cls(tokens, targets, reply)

    @property
    def target_positions(self) -> np.ndarray:
        return (self.targets != NO_TARGET).nonzero()[0]

    @property
    def outline(self) -> Outline:
        at, images = self.target_positions, {placed.span.start: placed.image.digest for placed in self.images}
        return Outline(self.tokens, at[0] if self.positions is None else 0, at[-1] + 1, images)

    def mrope_positions(self) -> np.ndarray:
        """[length, 3]: each token's time, row and column. Text counts on from the highest of those before it."""
        positions, done, following = np.empty((len(self.tokens), 3), np.int64), 0, 0
        for placed in self.images:
            assert placed.grid
            start = following + placed.span.start - done
            positions[done : placed.span.start] = np.arange(following, start)[:, None]
            positions[placed.at] = start + np.indices((1, *placed.grid)).reshape(3, -1).T
            done, following = placed.span.stop, start + max(placed.grid)
        positions[done:] = following + np.arange(len(positions) - done)[:, None]
        return positions

    def cut(self, length: int) -> "TokenSequence":
        """The sequence truncated to this length, or to the start of an image that would lose its end."""
        if len(self.tokens) <= length:
            return self
        length = next((placed.span.start for placed in self.images if length in placed.span), length)
        targets, images = self.targets[:length].copy(), tuple(p for p in self.images if p.span.stop <= length)
        targets[-1:] = NO_TARGET
        return replace(self, tokens=self.tokens[:length].copy(), targets=targets, images=images)


@dataclass(frozen=True, eq=False)
class Example:
    """One training example: sequences that always share a microbatch. Each has at least one target."""

    sequences: tuple[TokenSequence, ...]
    origin: str = ""  # the file and line
    columns: dict[str, Tensor] = field(default_factory=dict)  # for the loss; a batch joins them end to end

    @cached_property
    def reply_sizes(self) -> list[int]:
        """The number of targets in each reply."""
        sizes = [0] * (max((sequence.reply for sequence in self.sequences), default=-1) + 1)
        for sequence in self.sequences:
            sizes[sequence.reply] += len(sequence.target_positions)
        return sizes

    @property
    def target_count(self) -> int:
        return sum(self.reply_sizes)

    @cached_property
    def size(self) -> int:
        """The number of tokens that the model computes for this example alone, with shared prefixes counted once."""
        if len(self.sequences) == 1:
            return self.lengths[0]
        segments, _ = share_prefixes([sequence.outline for sequence in self.sequences])
        return sum(len(segment.tokens) for segment in segments)

    @property
    def lengths(self) -> list[int]:
        """Each sequence's length up to its last target. Later tokens are never computed."""
        return [int(sequence.target_positions[-1]) + 1 for sequence in self.sequences]

    @property
    def images(self) -> list[PlacedImage]:
        """Its distinct images, each as one of its sequences has it."""
        return list({placed.image: placed for sequence in self.sequences for placed in sequence.images}.values())

    def unshared(self, longer_than: int) -> "Example":
        """The example in which no sequence that is longer than this shares a prefix."""
        sequences = tuple(
            replace(s, positions=np.arange(len(s.tokens))) if s.positions is None and len(s.tokens) > longer_than else s
            for s in self.sequences
        )
        return replace(self, sequences=sequences)

    def extras(self) -> str:
        """What it holds besides its sequences, for a fingerprint."""
        return repr({name: value.tolist() for name, value in self.columns.items()})


def with_column(examples: list[Example], name: str, values: list[Tensor]) -> list[Example]:
    """The examples, each with one of these tensors as a column. A loss finds them end to end in `batch.columns`."""
    pairs = zip(examples, values, strict=True)
    return [replace(example, columns={**example.columns, name: value}) for example, value in pairs]


def join_turns(turns: list[TokenSequence]) -> list[TokenSequence]:
    """Folds each turn into the next where it is that turn's start, as it is unless the template rewrites history."""
    joined: list[TokenSequence] = []
    for turn in turns:
        if joined and np.array_equal(turn.tokens[: len(joined[-1].tokens)], joined[-1].tokens):
            earlier, targets = joined.pop(), turn.targets.copy()
            targets[earlier.target_positions] = earlier.targets[earlier.target_positions]
            turn = replace(turn, targets=targets)
        joined.append(turn)
    return joined
