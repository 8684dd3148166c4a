"""The softmax over a chunk of the head's logits."""

import torch
from torch import Tensor

from drivetrain.kernels.cpu import rows
from drivetrain.kernels.devices import tuned_as
from drivetrain.kernels.dispatch import enabled

_BLOCK_LOGITS = {"cpu": 2**20, "cuda": 2**26}  # per pass of the reference, whose temporaries are fp32


def logsumexp(logits: Tensor, overwrite: bool = False) -> Tensor:
    """Each row's logsumexp, as [positions, 1] in fp32. With `overwrite`, the logits become their softmax."""
    if enabled("triton_softmax"):
        from drivetrain.kernels.gpu import softmax

        return softmax.logsumexp(logits, overwrite)
    if enabled("cpp_softmax"):
        return rows.softmax(logits, logits if overwrite else None)
    size = max(1, _BLOCK_LOGITS[tuned_as(logits.device)] // logits.shape[1])
    wide = logits.new_empty(min(size, len(logits)), logits.shape[1], dtype=torch.float32)
    return torch.cat([_block(block, wide[: len(block)], overwrite) for block in logits.split(size)])


def _block(logits: Tensor, wide: Tensor, overwrite: bool) -> Tensor:
    """A block's logsumexp by way of torch's softmax, which is one fused kernel where its logsumexp is four."""
    best = wide.copy_(logits).amax(-1, keepdim=True)
    torch.softmax(wide, -1, out=wide)
    if overwrite:
        logits.copy_(wide)
    return best - wide.amax(-1, keepdim=True).log()
