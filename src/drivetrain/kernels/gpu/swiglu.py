"""SwiGLU and its gradient, each in one pass, for layers that are not compiled."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def swiglu(gate_up: Tensor, grad: Tensor | None = None) -> Tensor:
    """With the result's gradient, it gives that of `gate_up` instead."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width if grad is None else 2 * width)
    grad = None if grad is None else grad.contiguous()
    _swiglu[(triton.cdiv(rows * width, _BLOCK),)](gate_up.contiguous(), grad, out, rows, width, _BLOCK)
    return out


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    gate_up: tl.tensor, grad: tl.tensor, out: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = at // WIDTH
    real, gates = row < rows, at + row * WIDTH
    gate, up = tl.load(gate_up + gates, real, 0).to(tl.float32), tl.load(gate_up + gates + WIDTH, real, 0)
    opened = tl.sigmoid(gate)
    if grad is None:
        tl.store(out + at, gate * opened * up, real)
    else:
        given = tl.load(grad + at, real, 0).to(tl.float32) * opened
        tl.store(out + gates, given * up * (1 + gate * (1 - opened)), real)
        tl.store(out + gates + WIDTH, given * gate, real)
