"""The model as decoding uses it: the working weights, without recomputation or compilation."""

import torch
from torch import Tensor

from drivetrain.generation.flash_cache import uses_graphs
from drivetrain.model.decoder import Decoder
from drivetrain.model.head import Head
from drivetrain.model.layers import Linear

_USUAL_ROWS = 64


def packs_weights(device: torch.device, dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def describe_decoding(model: Decoder) -> str:
    packed = packs_weights(model.device, model.dtype)
    return ", pre-packed weights" * packed + ", CUDA graphs" * uses_graphs(model)


def decoding_view(model: Decoder, consume: bool = False) -> Decoder:
    """It is valid until the weights change.

    A matmul on a CPU first rearranges its matrix, which with a decoding step's few rows takes about as long as the
    arithmetic. The view holds matrices that are rearranged already. With `consume`, the model gives up each matrix as
    that happens, and is of no further use.
    """
    with torch.device("meta"):
        view = Decoder(model.shape)
    view.load_state_dict(model.state_dict(), assign=True)
    if packs_weights(model.device, model.dtype):
        for name, module in view.named_modules():
            if isinstance(module, Linear | Head) and module.weight.ndim == 2:
                packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), _USUAL_ROWS)
                product = _PackedProduct(packed, getattr(module, "bias", None))
                setattr(module, "logits" if isinstance(module, Head) else "forward", product)
                del module.weight
                if consume:
                    model.get_parameter(f"{name}.weight").data = torch.empty(0, dtype=model.dtype)
    return view


class _PackedProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
