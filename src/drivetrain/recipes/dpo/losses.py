"""The pairwise losses that need no reference: ORPO and SimPO."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.packing import PackedBatch
from drivetrain.engine.losses import PairwiseLoss, with_rewards
from drivetrain.recipes.dpo.config import DpoPreferenceConfig


class ReferenceFreeLoss(PairwiseLoss):
    """A loss on each reply's mean log-probability. ORPO's examples carry `in_reply`, which is false for the prompt."""

    settings: DpoPreferenceConfig

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        beta, in_reply = self.settings.beta, batch.columns.get("in_reply", torch.ones_like(logprobs))
        means = (batch.sum_by_reply(logprobs * in_reply) / batch.sum_by_reply(in_reply)).view(-1, 2)
        chosen, rejected = (beta * means).unbind(1)
        if self.settings.loss == "simpo":
            loss = -F.logsigmoid(chosen - rejected - self.settings.margin)
        else:
            log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()  # a reply may be certain, but for rounding
            loss = -beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        sums = {name: each.sum() for name, each in with_rewards(loss, chosen, rejected).items()}
        return sums | {"chosen_nll": -(logprobs * (batch.replies % 2 == 0)).sum()}


def with_prompt_targets(pair: Example) -> Example:
    """The pair with its chosen side's prompt among the targets, as ORPO's likelihood term has it."""
    first, *others = pair.sequences
    whole = TokenSequence.completing([], first.tokens[: pair.lengths[0] + 1].tolist(), first.images)
    own = torch.from_numpy(first.targets[whole.target_positions] == whole.targets[whole.target_positions])
    in_reply = F.pad(own.float(), (0, pair.target_count - len(first.target_positions)), value=1)
    return replace(pair, sequences=(whole, *others), columns={"in_reply": in_reply})
