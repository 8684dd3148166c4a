"""The calls of `rows.cpp`."""

import torch
from torch import Tensor

from drivetrain.kernels.cpu.library import call

_BLOCK = 64  # rows whose gradients for a norm's weight one thread adds up


def norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMSNorm, and each row's scale for the backward pass."""
    x, weight = x.contiguous(), weight.to(x.dtype)
    out, scale = torch.empty_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    call("norm", x.dtype, x, weight, out, scale, scale.numel(), x.shape[-1], float(eps))
    return out, scale


def norm_backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of RMSNorm's input and weight."""
    grad, x, rows, width = grad.contiguous(), x.contiguous(), scale.numel(), x.shape[-1]
    out, parts = torch.empty_like(x), scale.new_zeros(-(-rows // _BLOCK), width)
    call("norm_backward", x.dtype, grad, x, weight.to(x.dtype), scale, out, parts, rows, width, _BLOCK)
    return out, parts.sum(0).to(weight.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Applies RoPE to [tokens, heads, head_dim]. A direction of -1 gives the backward pass."""
    assert cos.dtype == sin.dtype == x.dtype and len(cos) == len(sin) == len(x)
    x = x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
    out = x.new_empty(x.shape)
    call("rotate", x.dtype, x, x.stride(0), cos.contiguous(), sin.contiguous(), out, *x.shape, float(direction))
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, from rows that hold the gate and then up."""
    out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    call("swiglu", out.dtype, gate_up.contiguous(), out, *out.shape)
    return out


def swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(gate_up.shape)
    call("swiglu_backward", out.dtype, grad.contiguous(), gate_up.contiguous(), out, *grad.shape)
    return out


def gelu(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    call("gelu", x.dtype, x.contiguous(), out, x.shape[:-1].numel(), x.shape[-1])
    return out


def softmax(logits: Tensor, out: Tensor | None, temperature: float = 1) -> Tensor:
    """Each row's log-sum-exp. The softmax goes to `out`: the logits themselves, or a tensor in fp32."""
    assert out is None or (out.is_contiguous() and out.shape == logits.shape)
    logsumexp = logits.new_empty(len(logits), 1, dtype=torch.float32)
    outs = (out, None) if out is logits else (None, out)
    call("softmax", logits.dtype, logits.contiguous(), logsumexp, *outs, *logits.shape, 1 / temperature)
    return logsumexp


def accumulate(total: Tensor, term: Tensor) -> Tensor:
    """Adds a term to a tensor in fp32, in place."""
    assert total.is_contiguous() and total.shape == term.shape
    call("accumulate", term.dtype, total, term.contiguous(), total.numel())
    return total
