"""The MoE auxiliary losses (load balancing and router z-loss) and the experts' load over one step.

The load-balancing loss takes its token counts from each example alone, or from the whole previous step. So nothing
depends on which examples share a microbatch or a rank. A prefix that several examples share counts once for each.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from drivetrain.config.objective import MoeLossConfig
from drivetrain.data.example import Example
from drivetrain.data.packing import PackingLayout, to_device
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.mesh import Mesh


class RouterLosses:
    """The load-balancing loss and the z-loss of one step, summed over its microbatches and layers."""

    names = ("balance", "z_loss")

    def __init__(
        self, spec: ModelSpec, mesh: Mesh, settings: MoeLossConfig, counts: dict[str, int], last_load: Tensor | None
    ) -> None:
        """`counts` has the loss's divisors, and `last_load` the `load` of the step before, if there was one."""
        assert spec.moe
        self.moe, self.mesh, self.settings, self.counts = spec.moe, mesh, settings, counts
        layers = sorted(spec.moe.layers)
        if spec.num_layers - 1 in layers:  # the blocks of multi-token prediction are like the last
            layers += range(spec.num_layers, spec.num_layers + spec.mtp_depth)
        self._places = {layer: place for place, layer in enumerate(layers)}
        self._means = torch.zeros(len(self.names), dtype=torch.float64, device=mesh.device)
        self.load = self._means.new_zeros(len(layers), spec.moe.num_experts)
        """The tokens routed to each expert, by layer. They are this rank's until `metrics` sums them."""
        self._last_load = _relative(torch.ones_like(self.load) if last_load is None else last_load).float()

    def add_to(self, out: Tensor, logits: dict[int, Tensor], examples: list[Example], layout: PackingLayout) -> Tensor:
        """Attaches the weighted auxiliary losses of a stage's router logits to its output, and counts the load."""
        mesh, experts, top_k = self.mesh, self.moe.num_experts, self.moe.top_k
        visible, sizes = layout.visible(), np.array([sum(example.lengths) for example in examples], np.int64)
        every = np.concatenate([np.zeros(0, np.int64), *(visible[leaf] for leaf in layout.leaves)])
        part = mesh.cp_group.rank * mesh.dims.tp + mesh.tp_group.rank
        held = shard_range(layout.offsets[-1], mesh.dims.cp * mesh.dims.tp, part)
        mine = (held.start <= every) & (every < held.stop)
        tokens = to_device(every[mine] - held.start, mesh.device)
        owners = to_device(np.repeat(np.arange(len(examples)), sizes)[mine], mesh.device)  # each token's example
        scales = to_device((experts / top_k / sizes[:, None] ** 2).astype(np.float32), mesh.device)
        for layer, scores in logits.items():
            scores = scores.float().index_select(0, tokens)
            probabilities = scores.softmax(-1)
            chosen = (owners[:, None] * experts + probabilities.topk(top_k).indices).flatten()
            counts = scores.new_zeros(len(examples) * experts).index_add_(0, chosen, scores.new_ones(len(chosen)))
            counts = counts.view(-1, experts)
            self.load[self._places[layer]] += counts.sum(0)
            load = self._last_load[self._places[layer]]
            if self.settings.balance_over == "example" and examples:
                load = (mesh.cp_group.all_reduce(mesh.tp_group.all_reduce(counts)) * scales)[owners]
            balance = (probabilities * load).sum() / self.counts["balance"]
            z_loss = scores.logsumexp(-1).square().sum() / self.counts["z_loss"]
            self._means += torch.stack([balance, z_loss]).detach()
            out = _WithLoss.apply(out, self.settings.balance * balance + self.settings.z_loss * z_loss)
        return out

    def metrics(self) -> dict[str, Tensor]:
        """The two losses and the extremes of the load, over all ranks."""
        (balance, z_loss), load = self.mesh.world.all_reduce(self._means), self.mesh.world.all_reduce(self.load)
        load = _relative(load)
        return {"balance": balance, "z_loss": z_loss, "expert_load_max": load.max(), "expert_load_min": load.min()}


def _relative(load: Tensor) -> Tensor:
    """An expert's tokens over an even share of its layer's."""
    return load / load.mean(1, keepdim=True)


class _WithLoss(torch.autograd.Function):
    """Attaches an auxiliary loss to a tensor, so that any pipeline stage's backward pass takes its gradient too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
