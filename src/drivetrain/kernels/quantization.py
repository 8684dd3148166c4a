"""bitsandbytes' quantisers, with the shapes that we hold their results in. Each goes along the last dimension."""

import functools
import importlib
import logging
import math
import sys
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from drivetrain.errors import InputError
from drivetrain.kernels.devices import tuned_as

BLOCK = 64  # values that share a scale
_CHUNK = {"cpu": 2**18, "cuda": 2**24}  # values that are quantised at once, since that takes several fp32 copies
_FINEST = 1e-4  # of a block's largest value. The CPU's kernel cannot tell closer levels apart


def require(package: str, what: str) -> None:
    """Raises unless a package of the `quantize` extra is installed."""
    if not find_spec(package):
        raise InputError(f'{what} needs {package.replace("_", "-")}: pip install "drivetrain[quantize]"')


@functools.cache
def bitsandbytes() -> Any:
    """The library, with its operators registered.

    On some CPUs, importing it would download a kernel from the hub and run it. We use none, so `kernels` is hidden.
    """
    hub_kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with mock.patch.object(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True):
            return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": hub_kernels} if hub_kernels else {})


def group_size(columns: int) -> int:
    """How many values of a row get one NF4 scale.

    bitsandbytes' blocks run on from one row into the next. Where rows are no multiple of a block, each block's scale
    is repeated for smaller groups that do divide them.
    """
    return math.gcd(columns, BLOCK)


def quantize(matrix: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """A matrix's codes and fp32 scales: two NF4 codes a byte and a scale a group, or int8 and a scale a row."""
    bitsandbytes()
    *rows, columns = matrix.shape
    codes, scales, size = [], [], _CHUNK[tuned_as(matrix.device)]
    for chunk in matrix.reshape(-1, columns).split(BLOCK * max(1, size // (BLOCK * columns))):
        if scheme == "int8":
            own_codes, own_scales, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(chunk.half())
        else:
            own_codes, absmax = torch.ops.bitsandbytes.quantize_4bit(chunk.float(), BLOCK, "nf4", torch.uint8)
            group = group_size(columns)
            own_scales = absmax.repeat_interleave(BLOCK // group)[: chunk.numel() // group]
        codes.append(own_codes.flatten())
        scales.append(own_scales)
    return torch.cat(codes).view(*rows, -1), torch.cat(scales).view(*rows, -1)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The matrix that `quantize` has encoded, or whole groups of it, in the type of the scales."""
    if codes.dtype == torch.int8:
        return torch.ops.bitsandbytes.int8_vectorwise_dequant(codes.flatten(0, -2), scales.flatten()).view(codes.shape)
    shape, dtype = (*codes.shape[:-1], 2 * codes.shape[-1]), scales.dtype
    if shape[-1] == BLOCK * scales.shape[-1]:
        return torch.ops.bitsandbytes.dequantize_4bit(codes, scales.float().flatten(), BLOCK, "nf4", shape, dtype)
    ones = scales.new_ones(math.ceil(math.prod(shape) / BLOCK), dtype=torch.float32)
    levels = torch.ops.bitsandbytes.dequantize_4bit(codes, ones, BLOCK, "nf4", (math.prod(shape),), torch.float32)
    return (levels.view(*scales.shape, -1) * scales.unsqueeze(-1)).view(shape).to(dtype)


def quantize_blockwise(x: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    """The 8-bit codes and the scales of rows that are whole blocks, as in 8-bit Adam (Dettmers et al., 2022)."""
    levels = _levels(signed, x.device)
    codes, scales = torch.ops.bitsandbytes.quantize_blockwise(x, levels, BLOCK)
    return codes, scales.view(len(x), -1)


def dequantize_blockwise(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    """The fp32 values that `quantize_blockwise` has encoded."""
    levels = _levels(signed, codes.device)
    return torch.ops.bitsandbytes.dequantize_blockwise(codes, scales.flatten(), levels, BLOCK, torch.float32)


@functools.cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    """bitsandbytes' dynamic levels, changed so that encoding what was decoded gives the same values again.

    The unsigned ones have no zero, since Adam divides by them.
    """
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        levels = bitsandbytes().functional.create_dynamic_map(signed)
        if not signed:
            return levels.clamp(min=levels[levels > _FINEST][0]).to(device)
        levels[0] = -1
        return levels.where(levels.abs() > _FINEST, 0).to(device)
