"""The calls of `attention.cpp` and `decoding.cpp`."""

from typing import Any

import torch
from torch import Tensor

from drivetrain.kernels.cpu.library import available, call
from drivetrain.kernels.sinks import add_sinks, sinks_gradient

MOST_KEYS = 2048
"""In a segment. Beyond that its keys leave the CPU's cache, and torch's kernel is faster."""


def is_fused(device: torch.device, dtype: torch.dtype, keys: float) -> bool:
    """Whether the kernel takes a batch whose longest segment sees that many keys."""
    return keys <= MOST_KEYS and available(device, dtype)


def attend(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, window: int | None, sinks: Tensor | None = None
) -> Tensor:
    """Causal attention over packed segments.

    `bounds` is [2, segments + 1] in int32, for the queries and the keys. `longest` counts keys.
    """
    return _Attend.apply(q.contiguous(), k.contiguous(), v.contiguous(), bounds, longest, window, sinks)


def decode(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, prompts: Tensor, replies: Tensor, window: int | None
) -> Tensor:
    """Stores k and v, and attends. `table` has each slot's stored prompt, that prompt's length, and its own length."""
    q, out = q.contiguous(), q.new_empty(q.shape)
    caches = (each for cache in (prompts, replies) for each in (cache, cache.shape[1], cache.shape[3]))
    sizes = q.shape[1], *k.shape[1:], window
    call("decode", q.dtype, q, k.contiguous(), v.contiguous(), out, table, len(q), *caches, *sizes)
    return out


class _Attend(torch.autograd.Function):
    """The kernel with its backward pass, which recomputes the softmax from the saved log-sum-exps."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bounds: Tensor,
        longest: int,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        out, logsumexp = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.layout = bounds, bounds.shape[1] - 1, q.shape[1], *k.shape[1:], longest, window
        call("attend", q.dtype, q, k, v, out, logsumexp, *ctx.layout)
        if sinks is not None:
            logsumexp = add_sinks(out, logsumexp, sinks)
        ctx.save_for_backward(q, k, v, logsumexp, sinks, None if sinks is None else out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, logsumexp, sinks, out = ctx.saved_tensors
        grads = [torch.empty_like(x) for x in (q, k, v)]
        call("attend_backward", q.dtype, grad.contiguous(), q, k, v, logsumexp, *grads, *ctx.layout)
        return *grads, None, None, None, None if sinks is None else sinks_gradient(grad, out, logsumexp, sinks)
