"""The element-wise steps of a layer.

Eager autograd would make a pass over memory for each operator, and keep most of the results. The functions here have
hand-written gradients that do neither. `torch.compile` gets the plain formulas, and fuses them itself. Without
grad they skip autograd, whose overhead counts in a decoding step. Where it is enabled, each is one kernel in C++
or Triton.
"""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drivetrain.kernels.cpu import rows
from drivetrain.kernels.dispatch import enabled


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cuda or torch.compiler.is_compiling():  # CUDA has a fused kernel
        return F.rms_norm(x, weight.shape, weight, eps)
    return _RmsNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normed(x, weight, eps)[0]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE.

    x is [tokens, heads, head_dim], cos is [tokens, 1, head_dim] and sin is [tokens, 1, head_dim / 2].
    """
    return _Rotate.apply(x, cos, sin) if torch.is_grad_enabled() else _rotated(x, cos, sin, 1)


def split_heads(
    qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, norms: tuple[Tensor, Tensor] | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a fused [tokens, heads, head_dim] into q, k and v, with RoPE and any QK `norms` applied."""
    if enabled("triton_heads"):
        from drivetrain.kernels.gpu.heads import SplitHeads

        return SplitHeads.apply(qkv, *(norms or (None, None)), cos, sin, kv_heads, eps)
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norms:
        q, k = rms_norm(q, norms[0], eps), rms_norm(k, norms[1], eps)
    # A view of the values would keep the unrotated queries and keys alive until the backward pass.
    return rotate(q, cos, sin), rotate(k, cos, sin), v.contiguous()


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, from the two side by side."""
    if torch.compiler.is_compiling():
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up
    return _SwiGlu.apply(gate_up) if torch.is_grad_enabled() else _gated(gate_up)


def clamped_swiglu(gate_up: Tensor, slope: float, limit: float) -> Tensor:
    """gpt-oss's SwiGLU. As the plain one does, it keeps only its input for the backward pass."""

    def activation(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        gate = gate.clamp(max=limit)
        return gate * (slope * gate).sigmoid() * (up.clamp(-limit, limit) + 1)

    if torch.compiler.is_compiling() or not gate_up.requires_grad:
        return activation(gate_up)
    return checkpoint(activation, gate_up, use_reentrant=False, preserve_rng_state=False)


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's approximation by tanh. On a CPU, torch's takes five times as long as ours, which has no backward pass."""
    return rows.gelu(x) if enabled("cpp_gelu") and not x.requires_grad else F.gelu(x, approximate="tanh")


class Gather:
    """`x[index]`, for any x of that many rows. A repeated row's gradients are added up in fp32, in a fixed order."""

    def __init__(self, index: Tensor, rows: int) -> None:
        self.index, self.rows = index, rows

    def __call__(self, x: Tensor) -> Tensor:
        return _Gather.apply(x, self)

    @cached_property
    def bags(self) -> tuple[Tensor, Tensor]:
        """The backward's `embedding_bag` arguments: the index's positions sorted by row, and each row's offset."""
        rows, places = self.index.sort(stable=True)
        return places, torch.searchsorted(rows, torch.arange(self.rows, device=rows.device))


def accumulate(total: Tensor, term: Tensor) -> Tensor:
    """Adds to a tensor in fp32, in place."""
    return rows.accumulate(total, term) if enabled("cpp_accumulate") else total.add_(term)


def _normed(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMSNorm's output, and the reciprocal RMS that its backward pass needs."""
    if enabled("cpp_norm"):
        return rows.norm(x, weight, eps)
    wide = x.to(torch.float32, copy=True)
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
    return wide.mul_(scale).mul_(weight).to(x.dtype), scale


class _RmsNorm(torch.autograd.Function):
    """RMSNorm that saves only its inputs and the reciprocal RMS."""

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
    """RoPE's rotation. A `direction` of -1 inverts it, which is its backward pass."""
    if enabled("cpp_rotate"):
        return rows.rotate(x, cos, sin, direction)
    out = x * cos
    (low, high), (out_low, out_high) = x.chunk(2, -1), out.chunk(2, -1)
    out_low.addcmul_(high, sin, value=-direction)
    out_high.addcmul_(low, sin, value=direction)
    return out


class _Rotate(torch.autograd.Function):
    """RoPE that saves only the cosines and sines."""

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
    if enabled("triton_swiglu"):
        from drivetrain.kernels.gpu.swiglu import swiglu

        return swiglu(gate_up)
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


class _SwiGlu(torch.autograd.Function):
    """SwiGLU that saves only its input, and recomputes the activation in the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _gated(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        if enabled("cpp_swiglu"):
            return rows.swiglu_backward(grad, gate_up)
        if enabled("triton_swiglu"):
            from drivetrain.kernels.gpu.swiglu import swiglu

            return swiglu(gate_up, grad)
        out = torch.empty_like(gate_up)
        (gate, up), (gate_grad, up_grad) = gate_up.chunk(2, -1), out.chunk(2, -1)
        torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
        return out


class _Gather(torch.autograd.Function):
    """`index_select` with a deterministic backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gather: Gather) -> Tensor:
        ctx.gather, ctx.shape = gather, x.shape
        return x.index_select(0, gather.index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        places, starts = ctx.gather.bags
        return F.embedding_bag(places, grad.flatten(1), starts, mode="sum").view(ctx.shape), None
