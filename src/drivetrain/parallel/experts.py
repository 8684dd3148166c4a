"""Expert parallelism: each rank holds some experts, and all_to_alls dispatch and combine tokens, dropping none."""

import torch
from torch import Tensor

from drivetrain.kernels.permute import unsort
from drivetrain.model.decoder import Decoder
from drivetrain.model.moe import Experts, MixtureOfExperts
from drivetrain.parallel.comm_stats import comm_stats
from drivetrain.parallel.dims import shard_range
from drivetrain.parallel.group import Group


def apply_ep(model: Decoder, group: Group) -> None:
    """Shards each MoE layer's experts over the group."""
    for module in list(model.modules()):
        if isinstance(module, MixtureOfExperts):
            module.experts = _ParallelExperts(module.experts, group)


class _ParallelExperts(Experts):
    """This rank's experts, with the token dispatcher around them."""

    def __init__(self, whole: Experts, group: Group) -> None:
        super().__init__(whole.hidden_size, whole.spec)
        self.group = group
        self.expert_ranges = [shard_range(whole.spec.num_experts, group.size, rank) for rank in range(group.size)]
        for matrix in (self.gate_up_proj, self.down_proj):
            matrix.experts = self.expert_ranges[group.rank]
            matrix.allocate()

    def run(self, x: Tensor, ends: Tensor, dropout_seeds: Tensor | None) -> Tensor:
        """Dispatches the tokens, runs the local experts and sends the results back.

        A rank with nothing to send or receive still joins every collective, in both passes.
        """
        group, held = self.group, [len(experts) for experts in self.expert_ranges]
        num_local, send_counts = held[group.rank], ends.diff(prepend=ends.new_zeros(1)).long()
        recv_counts = group.all_to_all(send_counts, held, [num_local] * group.size)  # by sender, and then by expert
        totals = [part.sum() for part in (*send_counts.split(held), *recv_counts.split(num_local))]
        if isinstance(x, torch._subclasses.FakeTensor):  # there are no counts to read, so routing is taken to be even
            sent = [len(shard_range(len(x), group.size, rank)) for rank in range(group.size)]
            received = [sent[group.rank]] * group.size
        else:
            sent, received = torch.stack(totals).view(2, -1).tolist()
        comm_stats.work += (sum(received) - sum(sent)) * 3 * self.hidden_size * len(self.down_proj.in_range)

        x = group.all_to_all(x, sent, received)
        experts = torch.arange(num_local, device=x.device).repeat(group.size)
        order = experts.repeat_interleave(recv_counts, output_size=len(x)).argsort(stable=True)
        dropout_seeds = None if dropout_seeds is None else group.all_to_all(dropout_seeds, sent, received)[order]
        local_ends = recv_counts.view(-1, num_local).sum(0).cumsum(0, dtype=torch.int32)
        out = super().run(x.index_select(0, order), local_ends, dropout_seeds)
        return group.all_to_all(unsort(out, order), received, sent)
