"""The losses: pure functions from logprobs to sums.

A loss never averages. It returns named sums over a microbatch, and says what each is divided by in a whole step, so the
result cannot depend on how the step was split.
"""

from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.config.objective import MoeLossConfig, MtpConfig
from drivetrain.config.sections import PreferenceConfig
from drivetrain.data.example import NO_TARGET, Example
from drivetrain.data.packing import PackedBatch
from drivetrain.engine.reverse_kl import TeacherHead

PAIR_METRICS = ("preference_loss", "reward_margin", "reward_accuracy", "reward_chosen", "reward_rejected")


class Loss(Protocol):
    """A loss, as the engine takes it."""

    weights: dict[str, float]
    """The loss is this weighted sum of means. The other means are only reported."""
    head: Literal["lm", "score"] = "lm"
    """The head that it reads. With `score`, `sums` gets a classifier's scores in the place of log-probabilities."""
    teacher: TeacherHead | None = None
    """With this and the examples' column `teacher_states`, the batch's column `reverse_kl` has each target's."""
    temperature: float = 1.0
    """The logits are divided by this before they become log-probabilities."""
    mtp_depth: int = 0
    """The depths of multi-token prediction that it needs. The batch's column `mtp` has their log-probabilities."""
    moe: MoeLossConfig | None = None
    """With these settings, the layers with experts add the sums `balance` and `z_loss`."""

    verify_floor: float = 1e-12
    """`verify` takes the loss's error relative to at least this. It is 1 for a loss whose terms may cancel."""

    def counts(self, examples: list[Example]) -> dict[str, int]:
        """The divisor of each sum over these examples. A sum that is left out is not part of this step.

        Nor is one with neither a count nor a weight. Each rank counts its own part of a `StepBatch`, so a loss that
        gets one must name the same sums for any examples.
        """

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        """The named sums over a microbatch. `logprobs` holds one value for each of the batch's targets."""

    def logprob_grads(self, counts: dict[str, int]) -> list[float] | None:
        """The gradient for a target's log-probability, and then for each MTP depth's, if all targets share them."""
        return None


class CrossEntropyLoss(Loss):
    """Cross-entropy per target, which is reported as the loss, and any further terms.

    For a teacher's, examples carry the columns `teacher_ids` and `teacher`, and the batch gets `student` to match.
    """

    def __init__(self, moe: MoeLossConfig | None = None, distill: float = 0, mtp: MtpConfig | None = None) -> None:
        self.weights, self.moe, self.mtp_depth = {"loss": 1 - distill}, moe, mtp.depth if mtp else 0
        self.weights |= {"distill": distill} if distill else {}
        self.weights |= {"balance": moe.balance, "z_loss": moe.z_loss} if moe else {}
        self.weights |= {f"mtp_{depth + 1}": mtp.weight / mtp.depth for depth in range(mtp.depth)} if mtp else {}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        counts = dict.fromkeys(self.weights, sum(example.target_count for example in examples))
        if self.moe:
            tokens = sum(sum(example.lengths) for example in examples)
            counts |= {"balance": len(examples) if self.moe.balance_over == "example" else tokens, "z_loss": tokens}
        for depth in range(1, self.mtp_depth + 1):
            deep = sum(np.count_nonzero(s.targets[depth:] != NO_TARGET) for e in examples for s in e.sequences)
            counts[f"mtp_{depth}"] = int(deep)
        return counts

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        sums = {"loss": -logprobs.sum()}
        sums |= {f"mtp_{depth + 1}": -batch.columns["mtp"][:, depth].sum() for depth in range(self.mtp_depth)}
        if "distill" in self.weights:
            teacher, student = (_with_rest(batch.columns[name]) for name in ("teacher", "student"))
            sums["distill"] = (teacher.exp() * (teacher - student)).sum()
        return sums

    def logprob_grads(self, counts: dict[str, int]) -> list[float] | None:
        if "distill" in self.weights or getattr(self.sums, "__func__", None) is not CrossEntropyLoss.sums:
            return None  # a subclass with sums of its own may weigh targets unequally
        names = ["loss", *(f"mtp_{depth + 1}" for depth in range(self.mtp_depth))]
        return [-self.weights.get(name, 0) / counts[name] if counts.get(name) else 0 for name in names]


def _with_rest(logprobs: Tensor) -> Tensor:
    """Top-k logprobs with a column added for all other tokens together, floored as in Megatron."""
    return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-8).log()], 1)


class PairwiseLoss(Loss):
    """A preference loss per pair. Examples carry the column `reference`, and for `sppo` also `win_rate`."""

    def __init__(self, settings: PreferenceConfig) -> None:
        self.settings = settings
        self.weights = {"preference_loss": 1.0, "chosen_nll": settings.nll_weight}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        chosen_tokens = sum(pair.reply_sizes[0] for pair in examples)
        return dict.fromkeys(PAIR_METRICS, len(examples)) | {"chosen_nll": chosen_tokens}

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        ratios = log_ratios(logprobs, batch).view(-1, 2)
        pairs = Pairs(ratios, batch.reply_sizes.view(-1, 2), batch.columns.get("win_rate", 1))
        sums = {name: values.sum() for name, values in pair_metrics(pairs, self.settings).items()}
        return sums | {"chosen_nll": -(logprobs * (batch.replies % 2 == 0)).sum()}


class Pairs(NamedTuple):
    """What a pairwise loss is a function of."""

    logratios: Tensor  # [pairs, 2]: log-ratios of the policy to the reference, chosen first
    sizes: Tensor  # [pairs, 2]
    win_rate: Tensor | float


def log_ratios(logprobs: Tensor, batch: PackedBatch) -> Tensor:
    """Each reply's log-ratio of the policy to the reference.

    Subtracting before summing keeps two large and nearly equal sums from cancelling.
    """
    return batch.sum_by_reply(logprobs - batch.columns["reference"])


def pair_metrics(pairs: Pairs, settings: PreferenceConfig) -> dict[str, Tensor]:
    """The loss and the implicit rewards, with one value for each pair."""
    chosen, rejected = (settings.beta * pairs.logratios).unbind(1)
    return with_rewards(PAIRWISE_LOSSES[settings.loss](pairs, settings.beta), chosen, rejected)


def with_rewards(loss: Tensor, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """The `PAIR_METRICS`, from each pair's loss and its two rewards."""
    values = loss, chosen - rejected, chosen > rejected, chosen, rejected
    return dict(zip(PAIR_METRICS, values, strict=True))


def _sigmoid(pairs: Pairs, beta: float) -> Tensor:
    """The DPO loss."""
    return -F.logsigmoid(beta * (pairs.logratios[:, 0] - pairs.logratios[:, 1]))


def _ipo(pairs: Pairs, beta: float) -> Tensor:
    per_token = pairs.logratios / pairs.sizes  # as in TRL
    return (per_token[:, 0] - per_token[:, 1] - 0.5 / beta) ** 2


def _sppo(pairs: Pairs, beta: float) -> Tensor:
    goal = (pairs.win_rate - 0.5) / beta
    return (pairs.logratios[:, 0] - goal) ** 2 + (pairs.logratios[:, 1] + goal) ** 2


def _sppo_hard(pairs: Pairs, beta: float) -> Tensor:
    return _sppo(pairs._replace(win_rate=1), beta)


PAIRWISE_LOSSES = {"sigmoid": _sigmoid, "ipo": _ipo, "sppo": _sppo, "sppo_hard": _sppo_hard}
