"""A dropless mixture of experts."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drivetrain.kernels.devices import multiplies_groups
from drivetrain.kernels.elementwise import Gather, clamped_swiglu, swiglu
from drivetrain.kernels.permute import Permutation
from drivetrain.model.layer_specs import MlpSpec, MoeSpec
from drivetrain.model.layers import Linear, Mlp, tiled
from drivetrain.model.roles import Role
from drivetrain.model.router import Router, Routing


def has_grouped_matmul(sizes: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `F.grouped_mm` takes matrices of these sizes on this device."""
    aligned = all(size * dtype.itemsize % 16 == 0 for size in sizes)
    return aligned and multiplies_groups(device, dtype)


def _grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's tokens by its matrix. `ends` has the offset at which each expert's tokens end."""
    if len(x) and has_grouped_matmul(weights.shape[1:], x.device, x.dtype):
        return F.grouped_mm(x, weights.mT, offs=ends)
    # An expert without tokens runs too, so that every weight has a gradient.
    groups = x.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(group, weight) for group, weight in zip(groups, weights.unbind(), strict=True)])


class Experts(nn.Module):
    """The routed experts: permute, grouped SwiGLU MLP, unpermute. Expert parallelism replaces this module."""

    def __init__(self, hidden_size: int, moe: MoeSpec) -> None:
        super().__init__()
        self.hidden_size, self.spec = hidden_size, moe
        parts = {"gate_proj": moe.intermediate_size, "up_proj": moe.intermediate_size}
        self.gate_up_proj = Linear(hidden_size, parts, moe.bias, moe.num_experts)
        self.down_proj = Linear(moe.intermediate_size, hidden_size, moe.bias, moe.num_experts, Role.OUTPUT)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """The weighted sum of each token's experts. `chosen` and `weights` are [tokens, top_k]."""
        order = Permutation(chosen, self.spec.num_experts)
        out = self.run(order.permute(x), order.ends, None if dropout_seeds is None else dropout_seeds[order.tokens])
        return order.unpermute(out, weights)

    def run(self, x: Tensor, ends: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """Runs the experts on tokens that are sorted by expert. `ends` says where each expert's tokens end."""
        matmul = partial(_grouped_matmul, ends=ends)
        if self.spec.bias:
            rows = torch.arange(len(x), dtype=ends.dtype, device=x.device)
            by_token = Gather(torch.searchsorted(ends, rows, right=True), len(ends))

        def apply(matrix: Linear, x: Tensor) -> Tensor:
            out = matmul(x, matrix.weight) if matrix.quantized is None else matrix.quantized.grouped(x, matmul)
            if matrix.bias is not None:
                out = out + by_token(matrix.bias)
            return out if matrix.adapter is None else matrix.adapter(x, out, dropout_seeds, matrix.out_ranges, matmul)

        return apply(self.down_proj, self.activation(apply(self.gate_up_proj, x)))

    def activation(self, gate_up: Tensor) -> Tensor:
        if not self.spec.clamp:
            return swiglu(gate_up)
        return clamped_swiglu(gate_up, *self.spec.clamp)


class MixtureOfExperts(nn.Module):
    """An MoE layer: a router, the routed experts, and any shared expert."""

    def __init__(self, hidden_size: int, moe: MoeSpec) -> None:
        super().__init__()
        self.spec, self.tile, shared = moe, 0, moe.shared_intermediate_size
        self.gate = Router(hidden_size, moe)
        self.experts = Experts(hidden_size, moe)
        self.shared_expert = Mlp(hidden_size, MlpSpec(shared)) if shared else None
        self.shared_expert_gate = Linear(hidden_size, 1, role=Role.GATE) if shared and moe.shared_gate else None
        self.before_router, self.after_experts = nn.Identity(), nn.Identity()  # for tensor parallelism's hooks

    def forward(self, x: Tensor, dropout_seeds: Tensor | None = None) -> tuple[Tensor, Routing]:
        x, routing = self.route(x)
        routed = tiled(self.experts, self.tile, x, routing.chosen, routing.weights, dropout_seeds)
        return self.add_shared(routed, self.shared(x, dropout_seeds)), routing

    def route(self, x: Tensor) -> tuple[Tensor, Routing]:
        """The experts' input, and where each token goes."""
        x = self.before_router(x)
        return x, self.gate(x)

    def shared(self, x: Tensor, dropout_seeds: Tensor | None) -> Tensor | None:
        """The output of the shared expert, if there is one."""
        if self.shared_expert is None:
            return None
        out = self.shared_expert(x, dropout_seeds)
        return out if self.shared_expert_gate is None else self.shared_expert_gate(x).sigmoid() * out

    def add_shared(self, routed: Tensor, shared: Tensor | None) -> Tensor:
        """The layer's output, from the routed experts' and the shared one's."""
        return self.after_experts(routed if shared is None else routed + shared)
