"""Scores at examples' targets, collected over a pass's microbatches and then from the ranks that computed them."""

import torch
from torch import Tensor

from drivetrain.engine.passes import FinalStates, HeadFn
from drivetrain.parallel.group import Group


class TargetScores:
    """For each of some examples, [targets, width]: what `read` makes of its final states."""

    def __init__(self, counts: dict[int, int], read: HeadFn, width: int, device: torch.device) -> None:
        """`counts` has each example's number of targets, by its index."""
        self._counts, self._read = counts, read
        self._flat = torch.zeros(sum(counts.values()), width, device=device)
        self._scores = dict(zip(counts, self._flat.split(list(counts.values())), strict=True)) if counts else {}

    def record(self, final: FinalStates) -> Tensor:
        """A head function, which keeps a microbatch's scores if this rank owns them."""
        values, members = self._read(final), final.example_indices
        if members and final.owns_results:
            parts = values.split([self._counts[index] for index in members])
            torch._foreach_copy_([self._scores[index] for index in members], parts)
        return values

    def all_reduce(self, groups: list[Group]) -> dict[int, Tensor]:
        """The scores by index, from whichever rank of the groups has them."""
        for group in groups if len(self._flat) else ():
            group.all_reduce(self._flat)
        return self._scores
