"""The losses on the policy's own replies: online DPO's and GRPO's."""

from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.packing import Batch
from drivetrain.engine.losses import Loss, PairwiseLoss
from drivetrain.recipes.online.config import OnlinePreferenceConfig


class OnlinePairwiseLoss(PairwiseLoss):
    """Replies that the policy drew itself also tell how far it has moved from the reference."""

    def counts(self, examples: list[Example]) -> dict[str, int]:
        return super().counts(examples) | {"kl": sum(example.target_count for example in examples)}

    def sums(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return super().sums(logprobs, batch) | {"kl": _kl(logprobs.detach(), batch).sum()}


class GrpoLoss(Loss):
    """The clipped surrogate, per token. Examples carry `advantage`, `sampled`, and with a KL term `reference`."""

    verify_floor = 1.0

    def __init__(self, settings: OnlinePreferenceConfig, temperature: float) -> None:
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
