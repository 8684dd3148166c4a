"""The routers' losses and the experts' load over one step.

The counts that a token is balanced by are its own example's, or the whole of the step before. So nothing depends on
which examples share a microbatch or a rank. A prefix that several examples share counts once for each.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from drivetrain.config.objective import MoeLossConfig
from drivetrain.data.example import Example
from drivetrain.data.packing import PackingLayout, to_device
from drivetrain.model.decoder import RouterHook
from drivetrain.model.spec import ModelSpec
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.mesh import Mesh


class RouterLosses:
    names = ("balance", "z_loss")

    def __init__(
        self, spec: ModelSpec, mesh: Mesh, settings: MoeLossConfig, counts: dict[str, int], before: Tensor | None
    ) -> None:
        """`counts` has the loss's divisors, and `before` the `load` of the last step if there was one."""
        assert spec.moe
        self.moe, self.mesh, self.settings, self.counts = spec.moe, mesh, settings, counts
        layers = sorted(spec.moe.layers)
        layers += range(spec.num_layers, spec.num_layers + spec.mtp_depth * (spec.num_layers - 1 in layers))
        self._places = {layer: place for place, layer in enumerate(layers)}
        self._means = torch.zeros(len(self.names), dtype=torch.float64, device=mesh.device)
        self.load = self._means.new_zeros(len(layers), spec.moe.num_experts)
        """Each expert's tokens, by layer. They are this rank's until `metrics` sums them."""
        self._before = _relative(torch.ones_like(self.load) if before is None else before).float()

    def hook(self, examples: list[Example], layout: PackingLayout) -> RouterHook:
        mesh, experts, active = self.mesh, self.moe.num_experts, self.moe.top_k
        visible, sizes = layout.visible(), np.array([sum(example.lengths) for example in examples], np.int64)
        every = np.concatenate([np.zeros(0, np.int64), *(visible[leaf] for leaf in layout.leaves)])
        held = shard_range(
            layout.offsets[-1], mesh.dims.cp * mesh.dims.tp, mesh.cp_group.rank * mesh.dims.tp + mesh.tp_group.rank
        )
        mine = (held.start <= every) & (every < held.stop)
        rows = to_device(every[mine] - held.start, mesh.device)
        owners = to_device(np.repeat(np.arange(len(examples)), sizes)[mine], mesh.device)
        scales = to_device((experts / active / sizes[:, None] ** 2).astype(np.float32), mesh.device)

        def watch(layer: int, x: Tensor, logits: Tensor) -> Tensor:
            logits = logits.float().index_select(0, rows)
            probabilities = logits.softmax(-1)
            chosen = (owners[:, None] * experts + probabilities.topk(active).indices).flatten()
            counts = logits.new_zeros(len(examples) * experts).index_add_(0, chosen, logits.new_ones(len(chosen)))
            counts = counts.view(-1, experts)
            self.load[self._places[layer]] += counts.sum(0)
            crowding = self._before[self._places[layer]]
            if self.settings.balance_over == "example" and examples:
                crowding = (mesh.cp_group.all_reduce(mesh.tp_group.all_reduce(counts)) * scales)[owners]
            sums = (probabilities * crowding).sum(), logits.logsumexp(-1).square().sum()
            shares = {name: value / self.counts[name] for name, value in zip(self.names, sums, strict=True)}
            self._means += torch.stack(list(shares.values())).detach()
            return _WithLoss.apply(x, sum(getattr(self.settings, name) * value for name, value in shares.items()))

        return watch

    def metrics(self) -> dict[str, Tensor]:
        means, load = self.mesh.world.all_reduce(self._means), _relative(self.mesh.world.all_reduce(self.load))
        return dict(zip(self.names, means, strict=True)) | {
            "expert_load_max": load.max(),
            "expert_load_min": load.min(),
        }


def _relative(load: Tensor) -> Tensor:
    """An expert's tokens over an even share of its layer's."""
    return load / load.mean(1, keepdim=True)


class _WithLoss(torch.autograd.Function):
    """Adds a term to the objective, from any stage of a pipeline: it gets its gradient when the states get theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
