"""The sizes of examples as arrays, from which a step is planned without reading them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from drivetrain.data.example import Example


class Sizes(NamedTuple):
    """The columns of a table with a row for each example."""

    size: np.ndarray  # `Example.size`
    targets: np.ndarray
    unshared: np.ndarray  # its size if its sequences share no prefix
    longest: np.ndarray  # of its sequences
    sequences: np.ndarray
    image_values: np.ndarray


def size_table(examples: Iterable[Example]) -> np.ndarray:
    """[examples, columns of `Sizes`]."""
    table = np.array(list(map(_measure, examples)), np.int64).reshape(-1, len(Sizes._fields))
    return table.clip(max=2**31 - 1).astype("<i4")


def _measure(example: Example) -> tuple[int, ...]:
    if example.target_count:
        lengths, size = example.lengths, example.size
    else:  # a prompt
        lengths = [len(sequence.tokens) for sequence in example.sequences]
        size = sum(lengths)
    values = sum(placed.values for placed in example.images)
    return size, example.target_count, sum(lengths), max(lengths, default=0), len(lengths), values
