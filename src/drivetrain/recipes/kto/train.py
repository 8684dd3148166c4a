"""KTO: each reply is pushed above or below a reference point, as its label says."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drivetrain.checkpoints.source import ModelSource
from drivetrain.console import log
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import NO_TARGET, Example, TokenSequence
from drivetrain.data.lazy import LazyExamples
from drivetrain.data.packing import PackedBatch
from drivetrain.data.readers import row_formats
from drivetrain.data.readers.files import FileRow
from drivetrain.data.readers.row_formats import ChatRow
from drivetrain.data.sizes import Sizes
from drivetrain.data.step_batch import StepBatch, table_of
from drivetrain.engine import scoring
from drivetrain.engine.losses import Loss, log_ratios
from drivetrain.engine.step_result import Metrics
from drivetrain.planning.workload import Workload, with_reference_pass
from drivetrain.recipes.kto.config import KtoConfig, KtoPreferenceConfig
from drivetrain.rollouts.tracking import read_with_eval_prompts, with_tracked_reward
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.run import Run

_BALANCED = 3 / 4, 16 / 9  # of the good replies' total weight to the bad ones'. The paper advises 1 to 4/3


class KtoLoss(Loss):
    """KTO's loss per reply. Examples carry `reference`, and for each reply `desirable` and `reference_point`."""

    def __init__(self, settings: KtoPreferenceConfig) -> None:
        self.settings, self.weights = settings, {"loss": 1.0}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        labels = [label for example in examples for label in example.columns["desirable"].tolist()]
        counts = {"reward_chosen": labels.count(True), "reward_rejected": labels.count(False)}
        return dict.fromkeys(("loss", "kl"), len(labels)) | counts

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        settings, desirable, point = self.settings, batch.columns["desirable"], batch.columns["reference_point"]
        rewards = settings.beta * log_ratios(logprobs, batch)
        gains = rewards - settings.beta * point
        losses = torch.where(
            desirable, settings.desirable_weight * (-gains).sigmoid(), settings.undesirable_weight * gains.sigmoid()
        )
        sums = {"reward_chosen": (rewards * desirable).sum(), "reward_rejected": (rewards * ~desirable).sum()}
        return sums | {"loss": losses.sum(), "kl": point.sum()}


def read(config: KtoConfig, source: ModelSource) -> RowDataset:
    """Rows with a label, or pairs, which are a good and a bad reply to one prompt."""
    encoder = RowEncoder(source.renderer, config.data, source.spec.context_length)
    data = read_with_eval_prompts(config, source, encoder.converter(partial(_labelled, encoder), "labelled"))

    def count_labels() -> list[int]:
        counts = Counter(label for part in data.data.train for e in part for label in e.columns["desirable"].tolist())
        return [counts[True], counts[False]]

    settings, (good, bad) = config.preference, data.data.remembered("labels", count_labels)
    log.info(f"{good:,} replies are marked as good, and {bad:,} as bad")
    if not (good and bad):
        log.warning("kto learns best from both good and bad replies, and the data has only one kind")
    elif not _BALANCED[0] <= good * settings.desirable_weight / (bad * settings.undesirable_weight) <= _BALANCED[1]:
        key, weight = ("undesirable", good / bad) if good > bad else ("desirable", bad / good)
        log.warning(
            f"one kind outweighs the other; a preference.{key}_weight of {weight:.3g} times the other evens them out"
        )
    return data


def train(config: KtoConfig, run: Run) -> None:
    reference, policy, loss = run.reference(), run.policy(), KtoLoss(config.preference)
    limit = min(config.data.max_length, run.source.spec.context_length)
    has_point, zero = config.preference.loss == "kto", torch.zeros(())

    def moved(others: StepBatch, before: dict[int, Tensor]) -> Tensor:
        """The summed log-ratios of some mismatched replies, given the reference's part, and their number."""
        ratios = {at: now - before[at].to(now) for at, now in policy.own_logprobs(others).items()}
        counts = {at: torch.tensor([len(others[at].sequences)]) for at in ratios}
        return torch.stack([policy.share.sum_values(others, ratios), policy.share.sum_values(others, counts)])

    def with_point(batch: StepBatch, point: Tensor) -> StepBatch:
        return batch.with_columns(lambda at: {"reference_point": point.expand(len(batch[at].reply_sizes))})

    def scored(examples: Sequence[Example]) -> StepBatch:
        """The examples with the reference's log-probabilities, and the whole step's reference point."""
        if not has_point:
            return with_point(scoring.with_reference(examples, reference, policy), zero)
        batch = policy.share.placed(examples)
        others = batch.derived(*_all_mismatched(batch, limit))
        # Both kinds of reply in one example, so that the reference computes their prompt once.
        sizes = _with_others(batch.table, others.table)
        both = batch.derived(lambda at: Example(batch[at].sequences + others[at].sequences), sizes)
        found = scoring.own_logprobs(reference, both, policy)
        own = {at: values[: batch[at].target_count] for at, values in found.items()}
        point = _point(moved(others, {at: values[len(own[at]) :] for at, values in found.items()}))
        return with_point(scoring.with_own_columns(batch, reference=own), point)

    def evaluate(examples: Sequence[Example]) -> Metrics:
        """A first pass finds the reference point, which is that of the whole set."""
        point, others = zero, LazyExamples(*_all_mismatched(examples, limit), range(len(examples)))
        if has_point:
            parts = map(policy.share.placed, policy.share.parts(others))
            point = _point(torch.stack([moved(p, scoring.own_logprobs(reference, p, policy)) for p in parts]).sum(0))
        return policy.evaluate(
            examples, loss, lambda part: with_point(scoring.with_reference(part, reference, policy), point)
        )

    for examples in run.steps(with_tracked_reward(config, run, evaluate), train_loss=evaluate):
        run.update(scored(examples), loss)


def workload(config: KtoConfig, work: Workload, sample: list[Example]) -> Workload:
    """A step with the reference's pass."""
    note = "The two forward passes for the reference point are left out." if config.preference.loss == "kto" else ""
    return with_reference_pass(config, replace(work, note=note))


def _labelled(encoder: RowEncoder, row: FileRow, remarks: set[str]) -> Example:
    """A row's replies with their labels. That of a whole conversation is about what follows its user's last turn."""
    if row_formats.is_pair(row):
        return replace(encoder.pair(row, remarks), columns={"desirable": torch.tensor([True, False])})
    row_formats.check_weight(row)
    desirable, item = row_formats.feedback(row), row_formats.supervised(row, encoder.raw)
    if isinstance(item, ChatRow) and not item.first_reply:
        item = replace(item, first_reply=row_formats.last_user_turn(item) or 0)
    return Example(tuple(encoder.sequences(item, row, remarks)), columns={"desirable": torch.tensor([desirable])})


def _point(moved: Tensor) -> Tensor:
    return (moved[0] / moved[1]).clamp(min=0).float()


def _all_mismatched(examples: Sequence[Example], limit: int) -> tuple[Callable[[int], Example], np.ndarray]:
    """A function that gives each example's prompt before its predecessor's replies, and their rough sizes."""
    own = Sizes(*table_of(examples).T)
    prompt, targets, replies = own.size - own.targets, np.roll(own.targets, 1), np.roll(own.sequences, 1)
    longest = np.minimum(prompt + targets, limit)
    sizes = Sizes(prompt + targets, targets, replies * prompt + targets, longest, replies, own.image_values)
    return lambda at: mismatched(examples[at], examples[at - 1], limit), np.stack(sizes, 1)


def _with_others(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The table of sizes for examples that have both their own replies and the mismatched ones."""
    first, second = Sizes(*own.T), Sizes(*others.T)
    shared = {"size": first.size + second.targets, "longest": np.maximum(first.longest, second.longest)}
    return np.stack(Sizes(*(own + others).T)._replace(**shared, image_values=first.image_values), 1)


def mismatched(own: Example, other: Example, limit: int) -> Example:
    """One example's prompt before each of another's replies, or the first turn of each, within the limit."""
    first = own.sequences[0]
    start = int(first.target_positions[0])
    images, sequences = tuple(placed for placed in first.images if placed.span.stop <= start + 1), []
    for number in range(len(other.reply_sizes)):
        reply = next(sequence for sequence in other.sequences if sequence.reply == number)
        at = int(reply.target_positions[0])
        end = min((placed.span.start for placed in reply.images if placed.span.start > at), default=len(reply.tokens))
        tokens = np.concatenate([first.tokens[: start + 1], reply.tokens[at + 1 : end]])
        targets = np.concatenate([np.full(start, NO_TARGET, np.int32), reply.targets[at:end]])
        sequences.append(TokenSequence(tokens, targets, number, images=images).cut(max(limit, start + 2)))
    return Example(tuple(sequences))
