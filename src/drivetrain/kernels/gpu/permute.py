"""Rows moved between the order of the tokens and that of the experts. Each kernel is the other's gradient.

A program serves one token, so no two write to the same row, and the sums come out the same in every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def scatter(
    x: Tensor, places: Tensor, weights: Tensor | None = None, other: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`out[places[t, k]] = weights[t, k] * x[t]`. With `other`, also the dot products of those rows of it with x."""
    (tokens, active), width = places.shape, x.shape[1]
    out = x.new_empty(tokens * active, width)
    dots = None if other is None else x.new_empty(tokens, active, dtype=torch.float32)
    _scatter[(tokens,)](x.contiguous(), places, weights, other, out, dots, width, active, triton.next_power_of_2(width))
    return out, dots


def gather(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """`out[t]` is the sum over k of `weights[t, k] * rows[places[t, k]]`."""
    (tokens, active), width = places.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _gather[(tokens,)](rows.contiguous(), places, weights, out, width, active, triton.next_power_of_2(width))
    return out


@triton.jit
def _scatter(
    x: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    dots: tl.tensor,
    width: tl.tensor,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    row = tl.load(x + token * width + columns, inside, 0).to(tl.float32)
    for k in tl.static_range(ACTIVE):
        choice = token * ACTIVE + k
        at = tl.load(places + choice) * width + columns
        if weights is None:
            tl.store(out + at, row, inside)
        else:
            tl.store(out + at, row * tl.load(weights + choice), inside)
        if other is not None:
            tl.store(dots + choice, tl.sum(row * tl.load(other + at, inside, 0).to(tl.float32)))


@triton.jit
def _gather(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(ACTIVE):
        choice = token * ACTIVE + k
        row = tl.load(rows + tl.load(places + choice) * width + columns, inside, 0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + choice)
        total += row
    tl.store(out + token * width + columns, total, inside)
