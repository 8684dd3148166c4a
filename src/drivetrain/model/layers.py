"""The modules that hold weights. They are created empty; loading or initialising fills them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.model import kernels


class Linear(nn.Module):
    """One matrix, or several that read the same input and are stacked to run as one."""

    def __init__(self, inputs: int, outputs: int | dict[str, int], bias: bool = False, experts: int = 0) -> None:
        """A fused matrix names its parts, with their rows. With `experts`, there is one such matrix for each."""
        super().__init__()
        self.parts = outputs if isinstance(outputs, dict) else None
        self.experts = experts
        rows = sum(outputs.values()) if isinstance(outputs, dict) else outputs
        self.weight = nn.Parameter(torch.empty((experts, rows, inputs) if experts else (rows, inputs)))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj = Linear(width, {"gate_proj": inner, "up_proj": inner}, bias)
        self.down_proj = Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(kernels.swiglu(self.gate_up_proj(x)))
