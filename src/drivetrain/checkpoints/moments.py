"""AdamW's moments in 8 bits, as the optimizer and a checkpoint hold them.

Each 64 columns of a canonical tensor's row share a scale. The second moment is held as its root, which has the range of
the first: its square would underflow where the first does not, and the update would be huge.
"""

import torch.nn.functional as F
from torch import Tensor

from drivetrain.kernels.quantization import BLOCK, dequantize_blockwise, quantize_blockwise

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALES = "_scales"
"""The suffix of the group that has a moment's scales."""


def encode_moment(group: str, values: Tensor, start: int) -> list[Tensor]:
    """The codes and scales of some rows' fp32 moments, whose first column is `start` of the canonical tensor's."""
    signed, before, width = group == "exp_avg", start % BLOCK, values.shape[-1]
    rows = _whole_blocks(values if signed else values.sqrt(), before)
    codes, scales = quantize_blockwise(rows, signed)
    return [codes[:, before : before + width].view(values.shape), scales.view(*values.shape[:-1], -1)]


def decode_moment(group: str, codes: Tensor, scales: Tensor, start: int) -> Tensor:
    """The inverse of `encode_moment`."""
    signed, before, width = group == "exp_avg", start % BLOCK, codes.shape[-1]
    rows = dequantize_blockwise(_whole_blocks(codes, before), scales, signed)
    values = rows[:, before : before + width].contiguous().view(codes.shape)
    return values if signed else values.square_()


def _whole_blocks(x: Tensor, before: int) -> Tensor:
    rows, after = x.flatten(0, -2), -(before + x.shape[-1]) % BLOCK
    return F.pad(rows, (before, after)) if before or after else rows.contiguous()
