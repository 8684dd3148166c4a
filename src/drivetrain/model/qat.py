"""The rounding of quantisation-aware training, by compressed-tensors, in whose format the model is exported.

It is symmetric, and of the weights alone. int4 has a scale for each 32 values of a row, and the others one for a row.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

INT4_GROUP = 32


@functools.cache
def scheme_arguments(scheme: str) -> Any:
    """The library's `QuantizationArgs` for one of `train.qat`'s values."""
    from compressed_tensors.quantization import QuantizationArgs

    if scheme == "int4":
        return QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=INT4_GROUP)
    return QuantizationArgs(num_bits=8, type="int" if scheme == "int8" else "float", strategy="channel")


def encode(matrix: Tensor, scheme: str, widen: Callable[[Tensor], Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """A matrix's codes, in int8 or FP8, and its scales. Those are bf16 values, so a loader's cast changes none.

    `widen` takes each group's largest magnitude, and adds what other ranks have of the group.
    """
    from compressed_tensors.quantization import quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments, rows = scheme_arguments(scheme), matrix.float().flatten(0, -2)
    largest = rows.unflatten(1, (-1, arguments.group_size or rows.shape[1])).abs().amax(2)
    largest = widen(largest) if widen else largest
    scales = calculate_qparams(-largest, largest, arguments)[0].bfloat16().float()
    codes = quantize(rows, scales, None, arguments, arguments.pytorch_dtype())
    return codes.view(matrix.shape), scales.view(*matrix.shape[:-1], -1)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 matrix, from its codes and a scale for each equal group of a row."""
    return (codes.float().unflatten(-1, (scales.shape[-1], -1)) * scales.float().unsqueeze(-1)).flatten(-2)


@torch.no_grad()
def fake_quantize(
    matrix: Tensor, scheme: str, columns: range, inputs: int, all_max: Callable[[Tensor], Tensor]
) -> Tensor:
    """Some `columns` of a matrix that has that many `inputs`, with the values that an export gives them.

    `all_max` is the element-wise maximum over the ranks that have the other columns.
    """
    if not matrix.numel():
        return matrix
    if len(columns) == inputs:
        return decode(*encode(matrix, scheme))
    if scheme != "int4":
        return decode(*encode(matrix, scheme, all_max))
    before, first = columns.start % INT4_GROUP, columns.start // INT4_GROUP

    def widen(own: Tensor) -> Tensor:
        last = first + own.shape[1]
        return all_max(F.pad(own, (first, inputs // INT4_GROUP - last)))[:, first:last]

    whole_groups = F.pad(matrix, (before, -columns.stop % INT4_GROUP))
    return decode(*encode(whole_groups, scheme, widen))[..., before : before + len(columns)]
