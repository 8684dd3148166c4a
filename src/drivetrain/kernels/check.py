"""Which fast kernels a device offers, and whether each agrees there with its reference."""

import functools
import importlib.util
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from drivetrain.errors import first_line
from drivetrain.kernels.attention import FLASH_PACKAGES
from drivetrain.kernels.cases import CASES, KernelSizes, SeededInputs
from drivetrain.kernels.cpu.library import available
from drivetrain.kernels.dispatch import using

DECODING = ("cpp_decode", "triton_sampler", "triton_paged_attention")
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}


def has_triton(device: torch.device) -> bool:
    """Whether Triton kernels can run. On a CPU that takes Triton's interpreter, which is slow and serves tests."""
    if device.type == "cuda":
        return _installed("triton") and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1" and _installed("triton")


def available_kernels(sizes: KernelSizes, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The names of the kernels that this device offers for these sizes, before any check."""
    kernels = [name for name in CASES if name.startswith("cpp_")] if available(device, dtype) else []
    if has_triton(device):
        kernels += ["triton_heads", "triton_swiglu", "triton_softmax", "triton_sampler", "triton_paged_attention"]
        kernels += ["triton_permute"] if sizes.top_k else []
    if sizes.deltanet and device.type == "cuda" and dtype == torch.bfloat16 and has_triton(device):
        kernels += ["fla"] if _installed("fla") else []
    if device.type == "cuda" and dtype == torch.bfloat16 and sizes.head_dim % 8 == 0 and sizes.head_dim <= 256:
        generation = torch.cuda.get_device_capability(device)[0]
        fits = {
            "flash": generation >= 8 and torch.backends.cuda.is_flash_attention_available(),
            "cudnn": generation >= 8 and sizes.head_dim <= 128 and torch.backends.cudnn.is_available(),
            "triton": has_triton(device),
            "fa3": generation == 9 and _installed(FLASH_PACKAGES["fa3"]),
            "fa4": generation >= 9 and _installed(FLASH_PACKAGES["fa4"]),
        }
        kernels += [
            name for name, usable in fits.items() if usable and (name in ("flash", "triton") or not sizes.sinks)
        ]
    return kernels


@functools.cache
@torch.inference_mode(False)
@torch.enable_grad()
def check(kernel: str, sizes: KernelSizes, device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs a kernel's case against its fp32 reference, and returns what is wrong, or None."""
    with using(()):
        expected = CASES[kernel](sizes, SeededInputs(device, dtype, torch.float32))
    try:
        with using((kernel,)):
            return disagreement(CASES[kernel](sizes, SeededInputs(device, dtype, dtype)), expected, _TOLERANCE[dtype])
    except Exception as error:  # a compiler, a driver or another project's package can raise anything
        return failure(error)


def failure(error: Exception) -> str:
    return f"failed with {type(error).__name__}: {first_line(error)}"


def disagreement(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    """How some results differ from their reference, or None.

    Integers must be equal. The tolerance is for a tensor's norm, and its largest error gets five times that.
    """
    for one, other in zip(found, expected, strict=True):
        if one.shape != other.shape:
            return f"gave the shape {list(one.shape)} where its reference gives {list(other.shape)}"
        if not other.is_floating_point():
            if not torch.equal(one, other):
                return "chose other tokens than its reference"
            continue
        error, exact = (one.float() - other.float()).abs(), other.float().abs()
        for measure, allowed in ((torch.linalg.vector_norm, tolerance), (torch.amax, 5 * tolerance)):
            if not measure(error) <= allowed * measure(exact):
                return f"differs from its reference by {float(measure(error) / measure(exact)):.2%}"
    return None


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent package is missing or broken
        return False
