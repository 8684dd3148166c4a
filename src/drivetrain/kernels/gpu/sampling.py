"""The sampler: one program for each row of logits. It sorts nothing, and the host reads nothing.

Top-k and top-p each keep the logits from some threshold up. That is found by bisection over the logits' bits, with one
pass over the row for each bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drivetrain.kernels.gpu.softmax import load_logits, max_and_sum, row_launch


def sample(logits: Tensor, draws: Tensor, temperature: float, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)
    _sample[(rows,)](
        logits.contiguous(),
        draws.contiguous(),
        tokens,
        logprobs,
        vocab,
        1 / temperature,
        top_k if top_k < vocab else 0,
        float(top_p),
        BITS=16 if logits.dtype == torch.bfloat16 else 32,
        **row_launch(vocab),
    )
    return tokens, logprobs


@triton.jit
def _keys(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Signed integers of that many bits, in the same order as the logits."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) >> (32 - BITS)


@triton.jit
def _weights(x: tl.tensor, best: tl.tensor, scale: tl.tensor, floor: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.where(_keys(x, BITS) >= floor, tl.exp((x - best) * scale), 0.0)


@triton.jit
def _measure(
    row: tl.tensor,
    vocab: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The number of the logits whose key is at least `floor`, or their weight."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab, BLOCK):
        x = load_logits(row, start + tl.arange(0, BLOCK), vocab)
        if COUNT:
            sums += (_keys(x, BITS) >= floor).to(tl.float32)
        else:
            sums += _weights(x, best, scale, floor, BITS)
    return tl.sum(sums)


@triton.jit
def _threshold(
    row: tl.tensor,
    vocab: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    needed: tl.tensor,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest key from which the measure is still `needed`, and at most that of the best logit."""
    low = tl.full((), -(2 ** (BITS - 1)), tl.int64)
    high = _keys(best, BITS).to(tl.int64)
    for _ in range(BITS):
        middle = (low + high + 1) >> 1
        enough = _measure(row, vocab, best, scale, middle.to(tl.int32), COUNT, BITS, BLOCK) >= needed
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
    return low.to(tl.int32)


@triton.jit(do_not_specialize=["top_k"])
def _sample(
    logits: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64)
    row = logits + position * vocab
    best, total = max_and_sum(row, vocab, scale, BLOCK)
    floor = tl.full((), -(2 ** (BITS - 1)), tl.int32)
    if top_k > 0:
        floor = _threshold(row, vocab, best, scale, top_k, True, BITS, BLOCK)
    if top_p < 1:
        needed = top_p * _measure(row, vocab, best, scale, floor, False, BITS, BLOCK)
        floor = tl.maximum(floor, _threshold(row, vocab, best, scale, needed, False, BITS, BLOCK))

    # The draw's place in the running sum of the weights: first its block, and then its token.
    kept = tl.zeros((), tl.float64)
    for start in range(0, vocab, BLOCK):
        x = load_logits(row, start + tl.arange(0, BLOCK), vocab)
        kept += tl.sum(_weights(x, best, scale, floor, BITS)).to(tl.float64)
    point = tl.load(draws + position) * kept
    passed, before, first = tl.zeros((), tl.float64), tl.zeros((), tl.float64), tl.zeros((), tl.int32)
    for start in range(0, vocab, BLOCK):
        x = load_logits(row, start + tl.arange(0, BLOCK), vocab)
        weight = tl.sum(_weights(x, best, scale, floor, BITS)).to(tl.float64)
        reached = (passed < point) & (weight > 0)
        before = tl.where(reached, passed, before)
        first = tl.where(reached, start, first)
        passed += weight
    ids = first + tl.arange(0, BLOCK)
    weights = _weights(load_logits(row, ids, vocab), best, scale, floor, BITS).to(tl.float64)
    reached_ids = (before + (tl.cumsum(weights, 0) - weights) < point) & (weights > 0)
    token = tl.max(tl.where(reached_ids, ids, 0))

    tl.store(tokens + position, tl.where(total > 0, token, -1))
    tl.store(logprobs + position, (tl.load(row + token).to(tl.float32) - best) * scale - tl.log(total))
