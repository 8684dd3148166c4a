"""Self-play's loss, over pairs and plain examples in one batch."""

from enum import IntEnum
from typing import ClassVar

import torch
from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.packing import PackedBatch
from drivetrain.engine.losses import PAIR_METRICS, Loss, Pairs, log_ratios, pair_metrics
from drivetrain.recipes.selfplay.config import SelfplayPreferenceConfig, SelfplayRoundConfig


class ReplyKind(IntEnum):
    """What a reply is in self-play. A rejected one comes just after its chosen one."""

    CHOSEN = 0
    REJECTED = 1
    BACK = 2
    REPLAY = 3


class SelfplayLoss(Loss):
    """Pairs and plain examples in one batch. They carry `reference`, and for each reply `role` and `win_rate`."""

    _LIKELIHOODS: ClassVar = {
        "chosen_nll": ReplyKind.CHOSEN,
        "back_nll": ReplyKind.BACK,
        "replay_nll": ReplyKind.REPLAY,
    }

    def __init__(self, settings: SelfplayPreferenceConfig, play: SelfplayRoundConfig) -> None:
        self.settings = settings
        self.weights = {"preference_loss": settings.weight, "chosen_nll": settings.nll_weight}
        self.weights |= {"back_nll": play.back_translation, "replay_nll": play.replay}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        replies = [each for e in examples for each in zip(e.columns["role"].tolist(), e.reply_sizes, strict=True)]
        counts = dict.fromkeys(PAIR_METRICS, sum(role == ReplyKind.REJECTED for role, _ in replies))
        counts |= {name: sum(n for role, n in replies if role == kind) for name, kind in self._LIKELIHOODS.items()}
        return {name: count for name, count in counts.items() if count}

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        # Every reply is scored against the one before it, and only true pairs count. Picking them would read a tensor.
        roles, each = batch.columns["role"], (log_ratios(logprobs, batch), batch.reply_sizes)
        ratios, sizes = (torch.stack([values.roll(1), values], 1) for values in each)
        per_pair = pair_metrics(Pairs(ratios, sizes, batch.columns["win_rate"]), self.settings)
        sums = {name: (values * (roles == ReplyKind.REJECTED)).sum() for name, values in per_pair.items()}
        return sums | {name: -(logprobs * (roles[batch.replies] == r)).sum() for name, r in self._LIKELIHOODS.items()}
