"""Pure functions from log-probabilities to sums.

A loss never averages. It returns named sums over a microbatch, and says what each is divided by in a whole step, so
the result cannot depend on how the step was split.
"""

from collections.abc import Callable
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from drivetrain.config.sections import Preference
from drivetrain.data.example import Example
from drivetrain.data.packing import Batch


class Loss(Protocol):
    weights: dict[str, float]
    """The loss is this weighted sum of means. The other means are only reported."""

    def counts(self, examples: list[Example]) -> dict[str, int]:
        """What each sum over these examples is divided by."""

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """`logprobs` holds one value for each of the batch's targets."""


class Likelihood:
    """Cross-entropy per target."""

    def __init__(self) -> None:
        self.weights = {"loss": 1.0}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        return {"loss": sum(example.target_count for example in examples)}

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -logprobs.sum()}


class Pairwise:
    """A preference loss per pair. Examples carry the column `reference`, and for `sppo` also `win_rate`."""

    def __init__(self, settings: Preference) -> None:
        self.settings = settings
        self.weights = {"preference_loss": 1.0, "chosen_nll": settings.nll_weight}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        per_pair = ("preference_loss", "reward_margin", "reward_accuracy", "reward_chosen", "reward_rejected")
        return dict.fromkeys(per_pair, len(examples)) | {"chosen_nll": sum(pair.reply_sizes[0] for pair in examples)}

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        # Subtracting per token, before summing, keeps two large and nearly equal sums from cancelling.
        per_token = logprobs - batch.columns["reference"]
        ratios = logprobs.new_zeros(len(batch.reply_sizes)).index_add(0, batch.replies, per_token).view(-1, 2)
        chosen, rejected = (self.settings.beta * ratios).unbind(1)
        return {
            "preference_loss": _PAIRWISE[self.settings.loss](ratios, self.settings.beta, batch).sum(),
            "reward_margin": (chosen - rejected).sum(),
            "reward_accuracy": (chosen > rejected).sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
            "chosen_nll": -(logprobs * (batch.replies % 2 == 0)).sum(),
        }


# Each takes [pairs, 2] log-ratios of the policy to the reference, chosen first, and gives one loss per pair.


def _sigmoid(ratios: Tensor, beta: float, batch: Batch) -> Tensor:
    return -F.logsigmoid(beta * (ratios[:, 0] - ratios[:, 1]))


def _ipo(ratios: Tensor, beta: float, batch: Batch) -> Tensor:
    per_token = ratios / batch.reply_sizes.view(-1, 2)  # as in TRL
    return (per_token[:, 0] - per_token[:, 1] - 0.5 / beta) ** 2


def _sppo(ratios: Tensor, beta: float, batch: Batch) -> Tensor:
    return _distance(ratios, (batch.columns["win_rate"] - 0.5) / beta)


def _sppo_hard(ratios: Tensor, beta: float, batch: Batch) -> Tensor:
    return _distance(ratios, 0.5 / beta)


def _distance(ratios: Tensor, goal: Tensor | float) -> Tensor:
    return (ratios[:, 0] - goal) ** 2 + (ratios[:, 1] + goal) ** 2


_PAIRWISE: dict[str, Callable[[Tensor, float, Batch], Tensor]] = {
    "sigmoid": _sigmoid,
    "ipo": _ipo,
    "sppo": _sppo,
    "sppo_hard": _sppo_hard,
}
