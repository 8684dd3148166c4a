"""The element-wise steps of a layer.

Eager autograd would make a pass over memory for each operator, and keep most of the results. The functions here have
hand-written gradients that do neither. `torch.compile` gets the plain formulas, and fuses them itself. Without
grad they skip autograd, whose overhead counts in a decoding step. On a CPU each is one kernel in C++, if that is
enabled.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.kernels.cpu import rows
from drivetrain.kernels.dispatch import enabled


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cuda or torch.compiler.is_compiling():  # CUDA has a fused kernel
        return F.rms_norm(x, weight.shape, weight, eps)
    return _RmsNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normed(x, weight, eps)[0]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [tokens, heads, head_dim], cos is [tokens, 1, head_dim] and sin is [tokens, 1, head_dim / 2]."""
    if torch.compiler.is_compiling():
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high * sin, low * sin], -1)
    return _Rotate.apply(x, cos, sin) if torch.is_grad_enabled() else _rotated(x, cos, sin, 1)


def swiglu(gate_up: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up
    return _SwiGlu.apply(gate_up) if torch.is_grad_enabled() else _gated(gate_up)


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`. The gradients of a row that is taken many times are added up in fp32."""
    return _GatherRows.apply(x, index)


def accumulate(total: Tensor, term: Tensor) -> Tensor:
    """Adds to a tensor in fp32, in place."""
    return rows.accumulate(total, term) if enabled("cpp_accumulate") else total.add_(term)


def _normed(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if enabled("cpp_norm"):
        return rows.norm(x, weight, eps)
    wide = x.to(torch.float32, copy=True)
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
    return wide.mul_(scale).mul_(weight).to(x.dtype), scale


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _normed(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        if enabled("cpp_norm"):
            return *rows.norm_backward(grad, x, weight, scale), None
        # Layer norm's fused backward pass, given a mean of zero, differs only in taking the mean out of the gradient.
        grad, wide_weight = grad.float(), weight.float()
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x.float(), weight.shape, torch.zeros_like(scale), scale, wide_weight, None, [True, True, False]
        )
        x_grad += (grad @ wide_weight).unsqueeze(-1) * (scale / x.shape[-1])
        return x_grad.to(x.dtype), weight_grad.to(weight.dtype), None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if enabled("cpp_rotate"):
        return rows.rotate(x, cos, sin, direction)
    out = x * cos
    (low, high), (out_low, out_high) = x.chunk(2, -1), out.chunk(2, -1)
    out_low.addcmul_(high, sin, value=-direction)
    out_high.addcmul_(low, sin, value=direction)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -1), None, None


def _gated(gate_up: Tensor) -> Tensor:
    if enabled("cpp_swiglu"):
        return rows.swiglu(gate_up)
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _gated(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        if enabled("cpp_swiglu"):
            return rows.swiglu_backward(grad, gate_up)
        out = torch.empty_like(gate_up)
        (gate, up), (gate_grad, up_grad) = gate_up.chunk(2, -1), out.chunk(2, -1)
        torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
        return out


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], grad.float()).to(grad.dtype), None
