"""A frozen matrix that is held in 4 or 8 bits, and widened for each matmul: once forward, and once backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.kernels.devices import tuned_as
from drivetrain.kernels.quantization import bitsandbytes, dequantize, group_size
from drivetrain.model.spec import Quantization

Matmul = Callable[[Tensor, Tensor], Tensor]

WIDENED = {"cpu": 2**20, "cuda": 2**27}
"""Values of a dense matrix that are widened at once. On a CPU, larger blocks would leave holes in the heap."""


class QuantizedMatrix(nn.Module):
    """The codes and scales of a matrix or a stack of them, and the factors of any adapters from earlier runs.

    Those stay beside it, since their change is mostly smaller than the gap between two levels, and rounding would lose
    it. The scales are in the compute precision, which holds those of a bf16 model exactly.
    """

    def __init__(self, rows: tuple[int, ...], in_range: range, inputs: int, parts: int, spec: Quantization) -> None:
        """It holds `in_range` of the whole matrix's `inputs`, and has as many `parts` as the matrices that it fuses."""
        super().__init__()
        bitsandbytes()
        self.in_range, self.code_range, self.scale_range, first = in_range, in_range, range(1), in_range.start
        if spec.scheme == "nf4":  # a tensor-parallel rank holds all of each group that it has some of
            group = group_size(inputs)
            self.scale_range = range(in_range.start // group, -(-in_range.stop // group))
            first = self.scale_range.start * group
            self.code_range = range(first // 2, self.scale_range.stop * group // 2)
        self.start, self.stop = in_range.start - first, in_range.stop - first

        def empty(*size: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=False)

        self.codes = empty(*rows, len(self.code_range), dtype=torch.uint8 if spec.scheme == "nf4" else torch.int8)
        self.scales = empty(*rows, len(self.scale_range))
        rank = parts * spec.adapter_rank
        self.left = empty(*rows, rank) if rank else None
        self.right = empty(*rows[:-1], rank, len(in_range)) if rank else None

    def dequantize(self, **gathered: Tensor) -> Tensor:
        """The matrix, in the compute precision. Where FSDP has sharded its parameters, they must be given whole."""
        return self._encoded()._replace(**gathered).matrix()  # type: ignore[arg-type]

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """As `F.linear`."""
        if torch.compiler.is_compiling():
            out = _linear(x, *self._encoded(), False)
        else:
            out = _Product.apply(x, self._encoded(), None)
        return out if bias is None else out + bias

    def grouped(self, x: Tensor, matmul: Matmul) -> Tensor:
        """The product with a stack of experts, by a function like `F.linear`."""
        return _Product.apply(x, self._encoded(), matmul)

    def _encoded(self) -> "_Encoded":
        return _Encoded(self.codes, self.scales, self.left, self.right, self.start, self.stop)


class _Encoded(NamedTuple):
    """All that a `QuantizedMatrix` is made from."""

    codes: Tensor
    scales: Tensor
    left: Tensor | None
    right: Tensor | None
    start: int
    stop: int

    def matrix(self) -> Tensor:
        weight = dequantize(self.codes, self.scales)[..., self.start : self.stop].contiguous()
        if self.left is None or self.right is None:
            return weight
        return weight.addmm_(self.left, self.right) if weight.ndim == 2 else weight.baddbmm_(self.left, self.right)

    def linear(self, x: Tensor) -> Tensor:
        """`x` times a dense matrix's transpose."""
        blocks = self._blocks()
        if len(blocks) == 1:
            return F.linear(x, self.matrix())
        out = x.new_empty(*x.shape[:-1], len(self.codes))
        for rows, block in blocks:
            out[..., rows] = F.linear(x, block.matrix())
        return out

    def input_gradient(self, grad: Tensor) -> Tensor:
        """The gradient of `linear`'s input."""
        blocks = self._blocks()
        if len(blocks) == 1:
            return grad @ self.matrix()
        total = grad.new_zeros(*grad.shape[:-1], self.stop - self.start, dtype=torch.float32)
        for rows, block in blocks:
            total += grad[..., rows] @ block.matrix()
        return total.to(grad.dtype)

    def _blocks(self) -> list[tuple[slice, "_Encoded"]]:
        size, blocks = max(1, WIDENED[tuned_as(self.codes.device)] // (self.stop - self.start)), []
        for rows in (slice(first, first + size) for first in range(0, len(self.codes), size)):
            left = None if self.left is None else self.left[rows]
            blocks.append((rows, self._replace(codes=self.codes[rows], scales=self.scales[rows], left=left)))
        return blocks


class _Product(torch.autograd.Function):
    """A product that does not keep the widened matrix for its backward pass. Only experts have a `matmul`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, encoded: _Encoded, matmul: Matmul | None) -> Tensor:
        ctx.encoded, ctx.matmul = encoded, matmul
        return matmul(x, encoded.matrix()) if matmul else encoded.linear(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.matmul:
            return ctx.encoded.input_gradient(grad), None, None
        return ctx.matmul(grad.contiguous(), ctx.encoded.matrix().mT), None, None


@torch.library.custom_op("drivetrain::quantized_linear", mutates_args=())
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, left: Tensor | None, right: Tensor | None, start: int, stop: int,
    backward: bool,
) -> Tensor:  # fmt: skip
    """The same as one operator. A compiler that saw inside would keep the forward pass's matrix for the backward."""
    encoded = _Encoded(codes, scales, left, right, start, stop)
    return encoded.input_gradient(x) if backward else encoded.linear(x)


@_linear.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, left: Any, right: Any, start: int, stop: int, backward: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], stop - start if backward else len(codes))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.columns = inputs[5:7]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(grad, *ctx.saved_tensors, *ctx.columns, True), *[None] * 7


_linear.register_autograd(_backward, setup_context=_save)
