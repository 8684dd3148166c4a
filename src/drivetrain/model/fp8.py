"""FP8 matmuls for the layers' dense matrices, through torchao. Weights and gradients keep their own precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.model.decoder import Decoder
from drivetrain.model.layers import Linear

ALIGNMENT = 16  # of every side of an FP8 matmul


class Fp8Linear:
    """`F.linear` with each operand cast to FP8, in the forward and the backward pass.

    Each tensor has one scale, which is a power of two. So a value rounds in the same way whichever others share its
    microbatch, unless it underflows.
    """

    def __init__(self, device: torch.device) -> None:
        from torchao.float8 import Float8LinearConfig
        from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

        self.config = Float8LinearConfig(round_scales_to_power_of_2=True, emulate=device.type == "cpu")
        self.gemms = Float8Linear(1, 1, config=self.config, device="meta").linear_mm_config
        self.function = matmul_with_hp_or_float8_args

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tokens = x.shape[0]
        if tokens == 0:  # these have no largest value to take a scale from
            return F.linear(x, weight, bias)
        padded = F.pad(x, (0, 0, 0, (tokens + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT - tokens))
        out = self.function.apply(padded, weight.T, self.gemms, self.config)[:tokens]
        return out if bias is None else out + bias


def use_fp8(model: Decoder, device: torch.device) -> None:
    """Switches the blocks' dense matmuls to FP8.

    The head, routers, routed experts and adapters stay in bf16, and so does a matrix with an unaligned side.
    """
    linear = Fp8Linear(device)
    modules = [module for block in model.blocks for module in block.modules() if isinstance(module, Linear)]
    factors = {factor for module in modules if module.adapter for factor in module.adapter.children()}
    for module in modules:
        is_dense = module.roles["weight"].is_hidden and not module.experts and module not in factors
        if is_dense and all(side % ALIGNMENT == 0 for side in module.sides):
            module.linear = linear
