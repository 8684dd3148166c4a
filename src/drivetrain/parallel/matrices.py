"""Applies a function to whole canonical matrices, however the ranks have divided them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from drivetrain.model.canonical import Region, slices_in
from drivetrain.parallel.weights import ParallelModel

_ROUND = 2**25  # about the most values that a rank puts together at once


class Matrices:
    """Gathers each sharded matrix on a root rank, applies a function there, and scatters the result.

    The root is one of the ranks that hold a shard of the matrix. Muon orthogonalizes its updates this way.
    """

    def __init__(self, weights: ParallelModel, names: set[str]) -> None:
        self.weights, self.world = weights, weights.mesh.world
        masters = {name: master for name, master in weights.masters.items() if name in names}
        regions = [{n: p.region for n, p in weights.shards(each).items()} for each in (masters, weights.owned(masters))]
        self._held, self._owned = zip(*self.world.all_gather_object(regions), strict=True)
        self._device, loads = next(iter(weights.masters.values())).device, [0] * self.world.size
        self.world.connect_pairs(self._device)  # before the first update, by which torch's cache may hold all memory
        self._rounds: dict[int, list[list[str]]] = defaultdict(lambda: [[] for _ in loads])
        for name, size in weights.canonical_shapes.items():
            if holders := [rank for rank, held in enumerate(self._held) if name in held]:
                root = min(holders, key=loads.__getitem__)
                self._rounds[loads[root] // _ROUND][root].append(name)
                loads[root] += math.prod(size)

    def apply(self, tensors: Mapping[str, Tensor], function: Callable[[Tensor], Tensor]) -> None:
        """Replaces each matrix with its `function`, in place. The tensors are sharded as the master weights are."""
        views, rank = {name: shard.view for name, shard in self.weights.shards(tensors).items()}, self.world.rank
        if self.world.size == 1:
            for view in views.values():
                view.copy_(function(view))
            return
        for roots in self._rounds.values():
            shapes = self.weights.canonical_shapes
            whole = {name: torch.empty(shapes[name], device=self._device) for name in roots[rank]}
            self._all_to_all(_local_shards(views, roots, self._owned[rank]), _root_views(whole, self._owned))
            whole = {name: function(matrix) for name, matrix in whole.items()}
            self._all_to_all(_root_views(whole, self._held), _local_shards(views, roots, self._held[rank]))

    def _all_to_all(self, inputs: list[list[Tensor]], outputs: list[list[Tensor]]) -> None:
        """One all_to_all over the world. Both arguments have a list of tensors for each rank."""
        sent, received = ([sum(map(torch.numel, blocks)) for blocks in side] for side in (inputs, outputs))
        flat = torch.cat([torch.empty(0, device=self._device), *(b.flatten() for blocks in inputs for b in blocks)])
        places = [block for blocks in outputs for block in blocks]
        values = self.world.all_to_all(flat, sent, received).split([place.numel() for place in places])
        for place, value in zip(places, values, strict=False):
            place.copy_(value.view(place.shape))


def _local_shards(views: dict[str, Tensor], roots: list[list[str]], mine: dict[str, Region]) -> list[list[Tensor]]:
    """This rank's shards, listed by their matrices' root rank."""
    return [[views[name] for name in names if name in mine] for names in roots]


def _root_views(whole: dict[str, Tensor], by_rank: tuple[dict[str, Region], ...]) -> list[list[Tensor]]:
    """Views of the root's full matrices, listed by the rank that has that shard."""
    return [[matrix[slices_in(held[name])] for name, matrix in whole.items() if name in held] for held in by_rank]
