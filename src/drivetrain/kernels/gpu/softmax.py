"""The head's softmax: one program for each row, which reads its logits twice and writes them once."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def logsumexp(logits: Tensor, overwrite: bool) -> Tensor:
    assert logits.is_contiguous()
    rows, vocab = logits.shape
    out = logits.new_empty(rows, 1, dtype=torch.float32)
    _logsumexp[(rows,)](logits, out, vocab, overwrite, **row_launch(vocab))
    return out


def row_launch(vocab: int) -> dict[str, int]:
    """The block and the warps of a kernel that walks along a row of logits."""
    block = min(triton.next_power_of_2(vocab), 8192)
    return {"BLOCK": block, "num_warps": max(1, block // 512)}


@triton.jit
def load_logits(row: tl.tensor, ids: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """In fp32, and -inf past the row's end."""
    return tl.where(ids < vocab, tl.load(row + ids, ids < vocab).to(tl.float32), -float("inf"))


@triton.jit
def max_and_sum(row: tl.tensor, vocab: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's largest logit, and the sum of `exp((logit - largest) * scale)`, which is NaN if a logit is NaN or inf."""
    best = tl.full((), -3.0e38, tl.float32)  # finite, as a whole block may be -inf
    total = tl.zeros((), tl.float32)
    for start in range(0, vocab, BLOCK):
        x = load_logits(row, start + tl.arange(0, BLOCK), vocab)
        higher = tl.maximum(best, tl.max(x))
        total = total * tl.exp((best - higher) * scale) + tl.sum(tl.exp((x - higher) * scale))
        best = higher
    return best, total


@triton.jit
def _logsumexp(
    logits: tl.tensor, out: tl.tensor, vocab: tl.tensor, OVERWRITE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    position = tl.program_id(0).to(tl.int64)
    row = logits + position * vocab
    best, total = max_and_sum(row, vocab, 1.0, BLOCK)
    tl.store(out + position, best + tl.log(total))
    if OVERWRITE:
        for start in range(0, vocab, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            tl.store(row + ids, tl.exp(load_logits(row, ids, vocab) - best) * (1 / total), ids < vocab)
