"""Matrices laid out in advance for oneDNN.

A matmul on a CPU first rearranges its matrix, which with a decoding step's few rows takes about as long as the
arithmetic.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from drivetrain.model.head import LMHead
from drivetrain.model.layers import Linear
from drivetrain.model.lora import is_adapter

_USUAL_ROWS = 64


def packs_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN can pre-pack matrices of that type on this device."""
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack_matrices(model: nn.Module, donor: nn.Module | None) -> None:
    """Replaces the matrices of the model's linear layers and head by pre-packed ones.

    A donor, which shares the model's memory, gives up each matrix as it is packed, and is of no further use.
    """
    modules: dict[str, Any] = dict(model.named_modules())
    for name, module in modules.items():
        is_plain = isinstance(module, Linear) and not module.experts and module.quantized is None
        if (is_plain or isinstance(module, LMHead)) and not is_adapter(f"{name}.weight"):
            dtype = module.weight.dtype
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), _USUAL_ROWS)
            product = partial(_packed_product, packed, getattr(module, "bias", None))
            setattr(module, "logits" if isinstance(module, LMHead) else "product", product)
            del module.weight
            if donor:
                donor.get_parameter(f"{name}.weight").data = torch.empty(0, dtype=dtype)


def _packed_product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """A linear layer's product with a pre-packed matrix."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
