"""Draws tokens. A draw depends on its logits, its seed and its position in the reply, and on nothing else."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.config.sections import SamplingConfig
from drivetrain.kernels.cpu.rows import softmax
from drivetrain.kernels.devices import widest_float
from drivetrain.kernels.dispatch import enabled
from drivetrain.seeds import random_bits

_BLOCK = 128  # tokens whose probabilities are searched as one


def uniforms(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """One number in (0, 1) for each seed and position."""
    return ((random_bits(seeds, positions) >> np.uint64(12)) + 0.5) / 2.0**52


def sample(logits: Tensor, draws: Tensor, settings: SamplingConfig) -> tuple[Tensor, Tensor]:
    """Applies the temperature, then top-k, then top-p. A row whose logits are not finite gives -1.

    Also gives each token's log-probability at that temperature, before the filters.
    """
    if settings.temperature == 0:
        best, greedy = logits.max(-1)
        return greedy.where(best.isfinite(), -1), torch.zeros_like(best)
    temperature = max(settings.temperature, 1e-30)
    if enabled("triton_sampler"):
        from drivetrain.kernels.gpu import sampling

        return sampling.sample(logits, draws, temperature, settings.top_k, settings.top_p)
    weights, finite = _probabilities(logits, temperature)
    # Filtering by a threshold keeps tied tokens together, and the search below in the order of the vocabulary.
    if 0 < settings.top_k < weights.shape[1]:
        weights.masked_fill_(weights < weights.topk(settings.top_k).values[:, -1:], 0)
    if settings.top_p < 1:
        weights.masked_fill_(weights < _nucleus_floor(weights, settings.top_p), 0)
    tokens = _invert(weights, draws.unsqueeze(1))
    return tokens.where(finite, -1).squeeze(1), weights.gather(1, tokens).log().squeeze(1)


def _probabilities(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The softmax at this temperature in fp32, and a mask of the rows whose logits are finite."""
    weights = logits.new_empty(logits.shape, dtype=torch.float32)
    if enabled("cpp_softmax"):
        return weights, ~softmax(logits, weights, temperature).isnan()
    best = logits.amax(-1, keepdim=True)
    weights.copy_(logits).sub_(best.float()).div_(temperature)
    return torch.softmax(weights, 1, out=weights), best.isfinite()  # on a CPU, `exp` is slow where it underflows


def _nucleus_floor(weights: Tensor, top_p: float) -> Tensor:
    """The least weight within each row's nucleus. Most nuclei are small, so few rows need a long sort."""
    needed = top_p * weights.sum(1, keepdim=True)
    floors, rows, count = torch.empty_like(needed), torch.arange(len(weights), device=weights.device), 64
    while len(rows):
        top = weights.topk(min(count, weights.shape[1])).values
        short = (top.cumsum(1) < needed).sum(1, keepdim=True)
        floors[rows] = top.gather(1, short.clamp(max=top.shape[1] - 1))
        more = (short == count).squeeze(1)
        rows, weights, needed, count = rows[more], weights[more], needed[more], count * 16
    return floors


def _invert(weights: Tensor, draws: Tensor) -> Tensor:
    """Inverse-CDF sampling. It finds each draw's block and then its token, which spares a long scan."""
    if padding := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block, within = _search(blocks.sum(2), draws)
    token, _ = _search(blocks.take_along_dim(block.unsqueeze(2), 1).squeeze(1), within)
    return block * _BLOCK + token


def _search(weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """The entry at a fraction of each row's total, and the fraction of that entry. Entries of zero are never found."""
    ends = weights.cumsum(1, dtype=widest_float(weights.device))
    point = fraction.clamp(1e-12, 1 - 1e-12) * ends[:, -1:]
    index = (ends < point).sum(1, keepdim=True)
    return index, 1 - (ends.gather(1, index) - point) / weights.gather(1, index)
