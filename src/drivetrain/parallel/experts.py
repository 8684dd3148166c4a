"""Expert parallelism: each rank holds some experts, and all_to_alls dispatch and combine tokens, dropping none."""

from typing import NamedTuple

import torch
from torch import Tensor

from drivetrain.kernels.permute import unsort
from drivetrain.model.decoder import Decoder
from drivetrain.model.moe import Experts, MixtureOfExperts
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.group import AsyncAllToAll, Group


def apply_ep(model: Decoder, group: Group) -> None:
    """Shards each MoE layer's experts over the group."""
    for module in list(model.modules()):
        if isinstance(module, MixtureOfExperts):
            module.experts = ParallelExperts(module.experts, group)


class Counts(NamedTuple):
    """How many tokens each expert gets."""

    sent: Tensor  # from this rank, by expert
    received: AsyncAllToAll  # by this rank's experts: by sender, and then by expert


class Dispatch(NamedTuple):
    """Tokens on their way to this rank's experts."""

    tokens: AsyncAllToAll
    dropout_seeds: AsyncAllToAll | None
    counts: Tensor  # by sender, and then by expert
    sent: list[int]  # by rank
    received: list[int]


class ParallelExperts(Experts):
    """This rank's experts, with the token dispatcher around them.

    Each of `count`, `dispatch` and `compute` ends by starting an all_to_all, so other work can be done between them.
    A rank with nothing to send or receive still joins every collective, in both passes.
    """

    def __init__(self, whole: Experts, group: Group) -> None:
        super().__init__(whole.hidden_size, whole.spec)
        self.group = group
        expert_ranges = [shard_range(whole.spec.num_experts, group.size, rank) for rank in range(group.size)]
        self.held = [len(experts) for experts in expert_ranges]
        self.num_local = self.held[group.rank]
        for matrix in (self.gate_up_proj, self.down_proj):
            matrix.experts = expert_ranges[group.rank]
            matrix.allocate()

    def run(self, x: Tensor, ends: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        return self.compute(self.dispatch(x, self.count(ends), dropout_seeds)).wait()

    def count(self, ends: Tensor) -> Counts:
        """Starts telling each rank how many tokens its experts will get."""
        sent = ends.diff(prepend=ends.new_zeros(1)).long()
        return Counts(sent, self.group.all_to_all_async(sent, self.held, [self.num_local] * self.group.size))

    def dispatch(self, x: Tensor, counts: Counts, dropout_seeds: Tensor | None) -> Dispatch:
        """Waits for the counts, and starts sending the tokens, which are sorted by expert."""
        group, recv_counts = self.group, counts.received.wait()
        totals = [part.sum() for part in (*counts.sent.split(self.held), *recv_counts.split(self.num_local))]
        if isinstance(x, torch._subclasses.FakeTensor):  # there are no counts to read, so routing is taken to be even
            sent = [len(shard_range(len(x), group.size, rank)) for rank in range(group.size)]
            received = [sent[group.rank]] * group.size
        else:
            sent, received = torch.stack(totals).view(2, -1).tolist()
        comm_stats.work += (sum(received) - sum(sent)) * 3 * self.hidden_size * len(self.down_proj.in_range)
        tokens = group.all_to_all_async(x, sent, received)
        seeds = None if dropout_seeds is None else group.all_to_all_async(dropout_seeds, sent, received)
        return Dispatch(tokens, seeds, recv_counts, sent, received)

    def compute(self, dispatch: Dispatch) -> AsyncAllToAll:
        """Waits for the tokens, runs the local experts, and starts sending the results back."""
        experts = torch.arange(self.num_local, device=dispatch.counts.device).repeat(self.group.size)
        order = experts.repeat_interleave(dispatch.counts, output_size=sum(dispatch.received)).argsort(stable=True)
        ends = dispatch.counts.view(-1, self.num_local).sum(0).cumsum(0, dtype=torch.int32)
        x = dispatch.tokens.wait().index_select(0, order)
        seeds = None if dispatch.dropout_seeds is None else dispatch.dropout_seeds.wait()[order]
        out = unsort(super().run(x, ends, seeds), order)
        return self.group.all_to_all_async(out, dispatch.received, dispatch.sent)
