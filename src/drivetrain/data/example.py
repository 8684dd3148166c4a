"""The unit of training: a conversation, a pair or a document, as token sequences with targets."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from drivetrain.data.prefixes import share_prefixes

NO_TARGET = -1


@dataclass(frozen=True, eq=False, slots=True)
class TokenSequence:
    """A sequence of tokens that attend to one another, with a target for some of its positions."""

    tokens: np.ndarray  # [length]
    targets: np.ndarray  # [length]: the id to predict at each position, or NO_TARGET
    reply: int = 0  # which of its example's replies this is part of; in a pair, 0 is chosen and 1 is rejected
    positions: np.ndarray | None = None  # by default they count from 0; a sequence with its own shares no prefix

    @classmethod
    def completing(cls, prompt: list[int], completion: list[int]) -> "TokenSequence":
        """A sequence whose targets are the completion's tokens."""
        tokens = np.array(prompt + completion, np.int32)
        targets = np.full_like(tokens, NO_TARGET)
        first = max(len(prompt), 1)
        targets[first - 1 : -1] = tokens[first:]
        return cls(tokens, targets)

    @property
    def target_positions(self) -> np.ndarray:
        return (self.targets != NO_TARGET).nonzero()[0]

    @property
    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        """What `share_prefixes` takes: the tokens, and positions whose first and last bound the unshared part."""
        at = self.target_positions
        return self.tokens, at if self.positions is None else np.array([0, at[-1]])

    def cut(self, length: int) -> "TokenSequence":
        """The sequence truncated to this length."""
        if len(self.tokens) <= length:
            return self
        targets = self.targets[:length].copy()
        targets[-1] = NO_TARGET
        return replace(self, tokens=self.tokens[:length].copy(), targets=targets)


@dataclass(frozen=True, eq=False)
class Example:
    """One training example: sequences that always share a microbatch. Each has at least one target."""

    sequences: tuple[TokenSequence, ...]
    origin: str = ""  # the file and line
    columns: dict[str, Tensor] = field(default_factory=dict)  # for the loss; a batch joins them end to end

    @cached_property
    def reply_sizes(self) -> list[int]:
        """The number of targets in each reply."""
        sizes = [0] * (max(sequence.reply for sequence in self.sequences) + 1)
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
