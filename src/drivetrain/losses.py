"""Pure functions from log-probabilities to sums.

A loss never averages. It returns named sums over a microbatch, and says what each is divided by in a whole step, so
the result cannot depend on how the step was split.
"""

from collections.abc import Callable
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from drivetrain.config.online import OnlinePreference
from drivetrain.config.sections import Preference
from drivetrain.data.example import Example
from drivetrain.data.packing import Batch


class Loss(Protocol):
    weights: dict[str, float]
    """The loss is this weighted sum of means. The other means are only reported."""
    temperature: float
    """The logits are divided by this before they become log-probabilities."""

    def counts(self, examples: list[Example]) -> dict[str, int]:
        """What each sum over these examples is divided by."""

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """`logprobs` holds one value for each of the batch's targets."""


class Likelihood:
    """Cross-entropy per target."""

    def __init__(self) -> None:
        self.weights, self.temperature = {"loss": 1.0}, 1.0

    def counts(self, examples: list[Example]) -> dict[str, int]:
        return {"loss": sum(example.target_count for example in examples)}

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -logprobs.sum()}


class Pairwise:
    """A preference loss per pair. Examples carry the column `reference`, and for `sppo` also `win_rate`."""

    def __init__(self, settings: Preference) -> None:
        self.settings, self.temperature = settings, 1.0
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


class OnlinePairwise(Pairwise):
    """Replies that the policy drew itself also tell how far it has moved from the reference."""

    def counts(self, examples: list[Example]) -> dict[str, int]:
        return super().counts(examples) | {"kl": sum(example.target_count for example in examples)}

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return super().sums(logprobs, batch) | {"kl": _kl(logprobs.detach(), batch).sum()}


class Grpo:
    """The clipped surrogate, per token. Examples carry `advantage`, `sampled`, and with a KL term `reference`."""

    def __init__(self, settings: OnlinePreference, temperature: float) -> None:
        self.settings, self.temperature = settings, temperature
        self.weights = {"policy_loss": 1.0} | ({"kl": settings.beta} if settings.beta else {})

    def counts(self, examples: list[Example]) -> dict[str, int]:
        targets = sum(example.target_count for example in examples)
        return dict.fromkeys([*self.weights, "clipped", "sampler_gap"], targets)

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        advantage, moved, clip = batch.columns["advantage"], logprobs - batch.columns["sampled"], self.settings.clip
        ratio = moved.exp()
        gain, bounded = ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage
        sums = {"policy_loss": -gain.minimum(bounded).sum(), "clipped": (bounded < gain).sum()}
        if self.settings.beta:  # with the ratio, its gradient is that of the KL divergence, and not only its value
            sums["kl"] = (ratio * _kl(logprobs, batch)).sum()
        return sums | {"sampler_gap": moved.detach().abs().sum()}


def _kl(logprobs: Tensor, batch: Batch) -> Tensor:
    """An estimate of the divergence from the reference at each sampled token, which is never negative."""
    behind = batch.columns["reference"] - logprobs
    return behind.expm1() - behind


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
