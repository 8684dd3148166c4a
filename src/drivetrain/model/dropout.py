"""Dropout whose mask follows from a seed for each token, so that no layout or packing changes it."""

import numpy as np
import torch
from torch import Tensor, nn

from drivetrain.seeds import derive_seed, random_bits


def feature_seeds(name: str, places: np.ndarray) -> Tensor:
    """An odd int32 seed for each of some features of what is named, on the host."""
    return torch.from_numpy(random_bits(derive_seed("dropout", name), places).astype(np.int32) | 1)


def dropped(token_seeds: Tensor, features: Tensor, rate: float) -> Tensor:
    """The mask, [..., tokens, features]. The wrapping product of two random odd numbers is uniform."""
    return token_seeds.unsqueeze(1) * features < int(2**32 * rate) - 2**31


class Dropout(nn.Module):
    """Dropout on what joins the residual stream. Without seeds it does nothing."""

    def __init__(self, rate: float, name: str, width: int) -> None:
        super().__init__()
        self.rate = rate
        self.feature_seeds = feature_seeds(name, np.arange(width if rate else 0))  # neither sharded nor saved

    def forward(self, x: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        if dropout_seeds is None or not self.rate:
            return x
        return x.masked_fill(dropped(dropout_seeds, self.feature_seeds, self.rate), 0) / (1 - self.rate)
