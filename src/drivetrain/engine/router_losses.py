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
from drivetrain.kernels.devices import widest_float
from drivetrain.model.layer_specs import MoeSpec
from drivetrain.model.router import Routing
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.group import Group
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
        layers = [index for index, layer in enumerate(spec.layers) if isinstance(layer.mlp, MoeSpec)]
        if spec.num_layers - 1 in layers:  # the blocks of multi-token prediction are like the last
            layers += range(spec.num_layers, spec.num_layers + spec.mtp_depth)
        self.places = {layer: place for place, layer in enumerate(layers)}
        self._means = torch.zeros(len(self.names), dtype=widest_float(mesh.device), device=mesh.device)
        self.load = self._means.new_zeros(len(layers), spec.moe.num_experts)
        """The tokens routed to each expert, by layer. They are this rank's until `metrics` sums them."""
        self._last_load = _relative(torch.ones_like(self.load) if last_load is None else last_load).float()

    def add_to(
        self, out: Tensor, routing: dict[int, Routing], examples: list[Example], layout: PackingLayout, cp_group: Group
    ) -> Tensor:
        """Attaches the weighted auxiliary losses of a stage's routing to its output, and counts the load.

        `cp_group` has the context ranks that share this microbatch.
        """
        mesh, experts, top_k = self.mesh, self.moe.num_experts, self.moe.top_k
        visible, sizes = layout.visible(), np.array([sum(example.lengths) for example in examples], np.int64)
        every = np.concatenate([np.zeros(0, np.int64), *(visible[leaf] for leaf in layout.leaves)])
        part = cp_group.rank * mesh.dims.tp + mesh.tp_group.rank
        held = shard_range(layout.offsets[-1], cp_group.size * mesh.dims.tp, part)
        mine = (held.start <= every) & (every < held.stop)
        tokens = to_device(
            every[mine] - shard_range(layout.offsets[-1], cp_group.size, cp_group.rank).start, mesh.device
        )
        owners = to_device(np.repeat(np.arange(len(examples)), sizes)[mine], mesh.device)  # each token's example
        scales = to_device((experts / top_k / sizes[:, None] ** 2).astype(np.float32), mesh.device)
        for layer, routed in routing.items():
            logits, scores = routed.logits.float().index_select(0, tokens), routed.scores.index_select(0, tokens)
            probabilities = scores / (scores.sum(-1, keepdim=True) + 1e-20) if self.moe.sigmoid else scores
            chosen = (owners[:, None] * experts + routed.chosen[tokens]).flatten()
            counts = scores.new_zeros(len(examples) * experts).index_add_(0, chosen, scores.new_ones(len(chosen)))
            counts = counts.view(-1, experts)
            self.load[self.places[layer]] += counts.sum(0)
            load = self._last_load[self.places[layer]]
            if self.settings.balance_over == "example" and examples:
                load = (cp_group.all_reduce(mesh.tp_group.all_reduce(counts)) * scales)[owners]
            balance = (probabilities * load).sum() / self.counts["balance"]
            z_loss = logits.logsumexp(-1).square().sum() / self.counts["z_loss"]
            self._means += torch.stack([balance, z_loss]).detach()
            if self.settings.balance or self.settings.z_loss:
                out = _WithLoss.apply(out, self.settings.balance * balance + self.settings.z_loss * z_loss)
        return out

    def metrics(self) -> dict[str, Tensor]:
        """The two losses and the extremes of the load, over all ranks."""
        (balance, z_loss), load = self.mesh.world.all_reduce(self._means), self.mesh.world.all_reduce(self.load)
        load = _relative(load)
        return {"balance": balance, "z_loss": z_loss, "expert_load_max": load.max(), "expert_load_min": load.min()}


def bias_changes(passes: list[RouterLosses], applied: Tensor) -> dict[int, Tensor]:
    """Each layer's change of its expert biases after a step's passes: up for the experts below the mean load.

    The counts are whole numbers over all ranks, so no layout changes it. It is zero if the step was not `applied`.
    """
    load, first = torch.stack([each.load for each in passes]).sum(0), passes[0]
    below = (load.sum(1, keepdim=True) - load * load.shape[1]).sign()
    changes = below.float().where(applied, 0) * (first.settings.bias_rate or 0)
    return {layer: changes[place] for layer, place in first.places.items()}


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
