"""The MoE permute and unpermute: tokens sorted by expert for a grouped matmul, and back."""

from typing import Any

import torch
from torch import Tensor

from drivetrain.kernels.dispatch import enabled
from drivetrain.kernels.elementwise import Gather


class Permutation:
    """A row for each pair of a token and one of its experts, sorted by expert. The host reads nothing of it."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        """`chosen` has each token's experts, as [tokens, top_k]."""
        by_expert, self._order = chosen.flatten().sort(stable=True)
        every = torch.arange(experts, device=chosen.device)
        self.ends = torch.searchsorted(by_expert, every, right=True, out_int32=True)  # bincount would wait
        """Where each expert's rows end."""
        self.tokens = self._order // chosen.shape[1]
        """The token in each row."""
        self._places: Tensor | None = None  # [tokens, top_k]: the row of each choice
        if enabled("triton_permute"):
            rows = torch.arange(chosen.numel(), device=chosen.device)
            self._places = torch.empty_like(rows).scatter_(0, self._order, rows).view(chosen.shape)

    def permute(self, x: Tensor) -> Tensor:
        """Copies each token to its experts' rows: from [tokens, hidden_size] to [tokens * top_k, hidden_size]."""
        return Gather(self.tokens, len(x))(x) if self._places is None else _Permute.apply(x, self._places)

    def unpermute(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's rows. `weights` is [tokens, top_k], in fp32."""
        if self._places is not None:
            return _Unpermute.apply(rows.contiguous(), weights.contiguous(), self._places)
        by_token = unsort(rows, self._order).unflatten(0, weights.shape)
        return (by_token * weights.to(rows.dtype).unsqueeze(-1)).sum(1)


def unsort(rows: Tensor, order: Tensor) -> Tensor:
    """Undoes `x[order]`, for a permutation."""
    return _Unsort.apply(rows, order)


class _Unsort(torch.autograd.Function):
    """`index_copy`, whose own backward pass would keep the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return torch.empty_like(rows).index_copy_(0, order, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.index_select(0, *ctx.saved_tensors), None


class _Permute(torch.autograd.Function):
    """The permute, by the Triton kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor) -> Tensor:
        from drivetrain.kernels.gpu.permute import scatter

        ctx.save_for_backward(places)
        return scatter(x, places)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        from drivetrain.kernels.gpu.permute import gather

        return gather(grad, ctx.saved_tensors[0]), None


class _Unpermute(torch.autograd.Function):
    """The weighted unpermute, by the Triton kernels."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
        from drivetrain.kernels.gpu.permute import gather

        ctx.save_for_backward(rows, weights, places)
        return gather(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        from drivetrain.kernels.gpu.permute import scatter

        rows, weights, places = ctx.saved_tensors
        return *scatter(grad, places, weights, rows), None
