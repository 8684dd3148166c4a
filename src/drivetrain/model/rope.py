"""Rotary frequencies under each kind of scaling.

They are worked out in fp32, in the order that transformers uses. A position multiplies any rounding difference, so
more exact arithmetic would give other logits than the model's consumers get at distant positions.
"""

import math
from typing import Any

import torch
from torch import Tensor


def frequencies(rope: dict[str, Any], head_dim: int) -> tuple[Tensor, float]:
    """Radians per position for each pair of channels, and the amplitude of the rotation."""
    if not head_dim:
        return torch.zeros(0, device="cpu"), 1.0
    periods = rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim)
    return SCALINGS[rope["rope_type"]](periods, rope)


def _default(periods: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    return 1 / periods, 1.0


def _linear(periods: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    return 1 / periods / rope["factor"], 1.0


def _llama3(periods: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """Llama 3's scaling: low frequencies are divided by the factor, high ones stay, and a ramp joins the two."""
    plain, low, high = 1 / periods, rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / plain)
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return (1 - kept) * plain / rope["factor"] + kept * plain, 1.0


def _yarn(periods: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """YaRN: a ramp from the original to the interpolated frequencies, and a scale for attention."""
    factor, pairs = rope["factor"], len(periods)

    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return pairs * math.log(period) / math.log(rope["rope_theta"])

    def amplitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs, dtype=torch.float32, device="cpu") - first) / (last - first or 1e-3)).clamp(0, 1)

    scale = rope.get("attention_factor")
    if scale is None:
        paired = rope.get("mscale") and rope.get("mscale_all_dim")
        scale = amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"]) if paired else amplitude(1)
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept, scale


SCALINGS = {"default": _default, "linear": _linear, "llama3": _llama3, "yarn": _yarn}
