"""A frozen matrix that is held in 4 or 8 bits, and widened for each matmul: once forward, and once backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.kernels.quantization import bitsandbytes, dequantize, group_size
from drivetrain.model.spec import Quantization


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
        out = _linear(x, *self._encoded(), False) if torch.compiler.is_compiling() else self.grouped(x, F.linear)
        return out if bias is None else out + bias

    def grouped(self, x: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The product by a function like `F.linear`, such as the experts' grouped matmul."""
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


class _Product(torch.autograd.Function):
    """A product that does not keep the widened matrix for its backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, encoded: _Encoded, matmul: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.encoded, ctx.matmul = encoded, matmul
        return matmul(x, encoded.matrix())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.matmul(grad.contiguous(), ctx.encoded.matrix().mT), None, None


@torch.library.custom_op("drivetrain::quantized_linear", mutates_args=())
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, left: Tensor | None, right: Tensor | None, start: int, stop: int,
    backward: bool,
) -> Tensor:  # fmt: skip
    """The same as one operator. A compiler that saw inside would keep the forward pass's matrix for the backward."""
    weight = _Encoded(codes, scales, left, right, start, stop).matrix()
    return F.linear(x, weight.T if backward else weight)


@_linear.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, left: Any, right: Any, start: int, stop: int, backward: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], stop - start if backward else len(codes))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.columns = inputs[5:7]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(grad, *ctx.saved_tensors, *ctx.columns, True), *[None] * 7


_linear.register_autograd(_backward, setup_context=_save)
