"""The expert axis: each rank holds some of the experts, and tokens travel to theirs and back. None is dropped."""

import torch
from torch import Tensor

from drivetrain.model.decoder import Decoder
from drivetrain.model.moe import Experts, MixtureOfExperts
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.group import Group


def apply_ep(model: Decoder, group: Group) -> None:
    for module in list(model.modules()):
        if isinstance(module, MixtureOfExperts):
            module.experts = _SplitExperts(module.experts, group)


class _SplitExperts(Experts):
    def __init__(self, whole: Experts, group: Group) -> None:
        super().__init__(whole.width, whole.spec)
        self.group = group
        self.shares = [shard_range(whole.spec.num_experts, group.size, rank) for rank in range(group.size)]
        for matrix in (self.gate_up_proj, self.down_proj):
            matrix.experts = self.shares[group.rank]
            matrix.allocate()

    def run(self, x: Tensor, ends: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """A rank with nothing to send or receive still takes every step, in both passes."""
        group, held = self.group, [len(experts) for experts in self.shares]
        mine, leaving = held[group.rank], ends.diff(prepend=ends.new_zeros(1)).long()
        arriving = group.all_to_all(leaving, held, [mine] * group.size)  # by sender, and then by expert
        totals = [part.sum() for part in (*leaving.split(held), *arriving.split(mine))]
        sent, received = torch.stack(totals).view(2, -1).tolist()
        comm_stats.work += (sum(received) - sum(sent)) * 3 * self.width * len(self.down_proj.in_range)

        x = group.all_to_all(x, sent, received)
        experts = torch.arange(mine, device=x.device).repeat(group.size).repeat_interleave(arriving, output_size=len(x))
        order = experts.argsort(stable=True)
        dropout_seeds = None if dropout_seeds is None else group.all_to_all(dropout_seeds, sent, received)[order]
        out = super().run(
            x.index_select(0, order), arriving.view(-1, mine).sum(0).cumsum(0, dtype=torch.int32), dropout_seeds
        )
        return group.all_to_all(torch.empty_like(out).index_copy_(0, order, out), received, sent)
