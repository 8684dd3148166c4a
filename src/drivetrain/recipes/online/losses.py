"""The losses on the policy's own replies: online DPO's, GRPO's with its variants, and a teacher's."""

import json

from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.packing import PackedBatch
from drivetrain.engine.losses import Loss, PairwiseLoss
from drivetrain.engine.reverse_kl import TeacherHead
from drivetrain.recipes.online.config import SWITCHES, OnlineConfig


class OnlinePairwiseLoss(PairwiseLoss):
    """Replies that the policy drew itself also tell how far it has moved from the reference."""

    def counts(self, examples: list[Example]) -> dict[str, int]:
        return super().counts(examples) | {"kl": sum(example.target_count for example in examples)}

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        return super().sums(logprobs, batch) | {"kl": _kl(logprobs.detach(), batch).sum()}


class PolicyLoss(Loss):
    """The clipped surrogate per token, with any KL term and any teacher's term.

    Examples carry `advantage`, `weight` and `sampled`, and as needed `old`, `reference` and `teacher_states`.
    """

    verify_floor = 1.0

    def __init__(self, config: OnlineConfig, teacher: TeacherHead | None = None) -> None:
        self.settings = settings = config.preference
        self.temperature, self.teacher = config.sampling.temperature, teacher
        self.weights = {} if settings.loss == "distill" else {"policy_loss": 1.0}
        if settings.beta and settings.loss != "rloo":  # which has it in the reward
            self.weights["kl_loss"] = settings.beta
        if teacher:
            self.weights["distill"] = config.distill.weight
        # The sampler's rounding would add up over a reply, or depend on when each tool returns.
        self._trusts_sampler = settings.ratio == "token" and not (config.online.functions or config.online.staleness)
        self._cap = config.online.importance_cap if config.online.staleness and "policy_loss" in self.weights else None
        in_reward = settings.loss == "rloo" and settings.beta > 0
        moves = config.online.updates > 1 and "policy_loss" in self.weights
        self.needs_old_logprobs = in_reward or (moves and not self._trusts_sampler)
        """Whether the policy must score each round before its first update."""

    def counts(self, examples: list[Example]) -> dict[str, int]:
        names = [*self.weights, *["clipped"] * ("policy_loss" in self.weights), *["kl"] * bool(self.settings.beta)]
        names += ["capped"] if self._cap else []
        return dict.fromkeys([*names, "sampler_gap"], sum(example.target_count for example in examples))

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        columns, weight = batch.columns, batch.columns.get("weight", 1)
        log_ratio = logprobs - columns.get("old", columns["sampled"] if self._trusts_sampler else logprobs.detach())
        sums = {"sampler_gap": (logprobs.detach() - columns["sampled"]).abs().sum()}
        importance: Tensor | int = 1
        if self._cap:  # older weights drew the replies, and `log_ratio` is from the policy as this round began
            ratio = self._ratio(columns.get("old", logprobs.detach()) - columns["sampled"], batch)
            importance, sums["capped"] = ratio.clamp(max=self._cap), (ratio > self._cap).sum()
        if "policy_loss" in self.weights:
            surrogate, clipped = self._surrogate(logprobs, log_ratio, batch)
            sums |= {"policy_loss": -(weight * importance * surrogate).sum(), "clipped": clipped.sum()}
        if self.settings.beta:  # with the ratio, its gradient is that of the KL divergence, and not only its value
            divergence = importance * log_ratio.exp() * _kl(logprobs, batch)
            sums |= {"kl_loss": (weight * divergence).sum(), "kl": divergence.detach().sum()}
        if self.teacher:
            sums["distill"] = columns["reverse_kl"].sum()
        return sums

    def _surrogate(self, logprobs: Tensor, log_ratio: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Each token's objective, and whether it is clipped. `log_ratio` is to the round's first policy."""
        settings, advantage = self.settings, batch.columns["advantage"]
        ratio, highest = self._ratio(log_ratio, batch), 1 + (settings.clip_high or settings.clip)
        if settings.loss == "cispo":
            return ratio.detach().clamp(max=highest) * advantage * logprobs, (ratio > highest) & (advantage > 0)
        surrogate, bounded = ratio * advantage, ratio.clamp(1 - settings.clip, highest) * advantage
        return surrogate.minimum(bounded), bounded < surrogate

    def _ratio(self, log_ratios: Tensor, batch: PackedBatch) -> Tensor:
        """For each token, its own ratio or its reply's, as `preference.ratio` says."""
        if (kind := self.settings.ratio) == "token":
            return log_ratios.exp()
        return (batch.sum_by_reply(log_ratios) / (batch.reply_sizes if kind == "sequence" else 1))[batch.replies].exp()


def _kl(logprobs: Tensor, batch: PackedBatch) -> Tensor:
    """An estimate of the divergence from the reference at each sampled token, which is never negative."""
    ref_log_ratio = batch.columns["reference"] - logprobs
    return ref_log_ratio.expm1() - ref_log_ratio


def describe_loss(config: OnlineConfig) -> str:
    """The loss with its settings, for the log."""
    settings, teacher = config.preference, f"the reverse KL divergence from {config.distill.teacher}"
    if settings.is_pairwise:
        return f"The loss is online DPO's {settings.loss}, with beta {settings.beta:g}"
    if settings.loss == "distill":
        return f"The loss is distill: {teacher}{'. The rewards are only reported' * bool(config.reward.count)}"
    values = settings.model_dump() | {"clip_high": settings.clip_high or settings.clip}
    shown = [
        f"{key} {json.dumps(values[key])}" for key in ("beta", *SWITCHES) if (key, settings.loss) != ("clip", "cispo")
    ]
    beside = f", plus {config.distill.weight:g} times {teacher}" if config.distill.teacher else ""
    return f"The loss is {settings.loss} ({', '.join(shown)}){beside}"
