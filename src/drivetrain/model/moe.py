"""A dropless mixture of experts."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.kernels.elementwise import swiglu
from drivetrain.kernels.permute import Permutation
from drivetrain.model.layers import Linear, Mlp
from drivetrain.model.spec import MoeSpec


def has_grouped_matmul(sizes: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> bool:
    aligned = all(size * dtype.itemsize % 16 == 0 for size in sizes)
    return aligned and (device.type == "cpu" or (dtype == torch.bfloat16 and torch.cuda.is_bf16_supported(False)))


def _grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if len(x) and has_grouped_matmul(weights.shape[1:], x.device, x.dtype):
        return F.grouped_mm(x, weights.mT, offs=ends)
    # An expert without tokens runs too, so that every weight has a gradient.
    groups = x.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(group, weight) for group, weight in zip(groups, weights.unbind(), strict=True)])


class Experts(nn.Module):
    """Takes tokens to their experts and back. This is the module to replace when experts live on other ranks."""

    def __init__(self, width: int, mixture: MoeSpec) -> None:
        super().__init__()
        self.width, self.mixture = width, mixture
        self.gate_up_proj = Linear(
            width, {"gate_proj": mixture.width, "up_proj": mixture.width}, False, mixture.experts
        )
        self.down_proj = Linear(mixture.width, width, False, mixture.experts)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, keys: Tensor | None) -> Tensor:
        """The weighted sum of each token's experts. `chosen` and `weights` are [tokens, active]."""
        order = Permutation(chosen, self.mixture.experts)
        out = self.run(order.permute(x), order.ends, None if keys is None else keys[order.tokens])
        return order.unpermute(out, weights)

    def run(self, x: Tensor, ends: Tensor, keys: Tensor | None) -> Tensor:
        """The rows are sorted by expert, and `ends` says where each expert's rows end."""
        matmul = partial(_grouped_matmul, ends=ends)

        def apply(matrix: Linear, x: Tensor) -> Tensor:
            out = matmul(x, matrix.weight)
            return out if matrix.adapter is None else matrix.adapter(x, out, keys, matrix.rows, matmul)

        return apply(self.down_proj, self.activation(apply(self.gate_up_proj, x)))

    def activation(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up)


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, mixture: MoeSpec) -> None:
        super().__init__()
        self.mixture = mixture
        self.gate = Linear(width, mixture.experts)
        self.experts = Experts(width, mixture)
        self.shared_expert = Mlp(width, mixture.shared_width) if mixture.shared_width else None
        self.shared_expert_gate = Linear(width, 1) if mixture.shared_width and mixture.shared_gate else None

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        weights, chosen = self.gate(x).softmax(-1, dtype=torch.float32).topk(self.mixture.active)
        if self.mixture.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        out = self.experts(x, chosen, weights, keys)
        if self.shared_expert is None:
            return out
        shared = self.shared_expert(x, keys)
        return out + (shared if self.shared_expert_gate is None else self.shared_expert_gate(x).sigmoid() * shared)
