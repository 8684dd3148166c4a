"""A short name for a model's weights. It is a sum, so ranks can each add up their own pieces, under any layout."""

from collections.abc import Iterable

import torch
from torch import Tensor

from drivetrain.seeds import derive_seed


def bit_sum(pieces: Iterable[tuple[str, Tensor]]) -> int:
    """The sum of the fp32 bit patterns, with another factor for each canonical name."""
    sums = ((name, piece.detach().float().view(torch.int32).sum(dtype=torch.int64)) for name, piece in pieces)
    return sum(int(total) * derive_seed(name) for name, total in sums)


def digest(total: int) -> str:
    """A `bit_sum` as twelve hex digits."""
    return f"{derive_seed(total):016x}"[-12:]
