"""A reward model: a score head on a language model, trained with the Bradley-Terry loss on pairs."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drivetrain.checkpoints.source import ModelSource
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example, TokenSequence
from drivetrain.data.images.rows import with_images
from drivetrain.data.mock import is_mock
from drivetrain.data.packing import PackedBatch
from drivetrain.data.readers import row_formats
from drivetrain.data.readers.files import FileRow
from drivetrain.data.readers.row_formats import Dropped, TextRow
from drivetrain.engine.losses import PAIR_METRICS, Loss, with_rewards
from drivetrain.errors import InputError
from drivetrain.model.classifier import SCORED_AT_EOS
from drivetrain.recipes.reward.config import RewardModelConfig, RewardPreferenceConfig
from drivetrain.training.batch_source import RowDataset
from drivetrain.training.run import Run


class BradleyTerryLoss(Loss):
    """`-logsigmoid(chosen - rejected - margin)` per pair, and any centring term. Examples carry the column `margin`."""

    head = "score"

    def __init__(self, settings: RewardPreferenceConfig) -> None:
        self.weights = {"preference_loss": 1.0}
        self.weights |= {"centering": settings.center_rewards} if settings.center_rewards else {}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        return dict.fromkeys([*PAIR_METRICS, *self.weights], len(examples))

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        chosen, rejected = logprobs.view(-1, 2).unbind(1)
        loss = -F.logsigmoid(chosen - rejected - batch.columns["margin"])
        sums = {name: each.sum() for name, each in with_rewards(loss, chosen, rejected).items()}
        return sums | {"centering": (chosen + rejected).square().sum()}


def read(config: RewardModelConfig, source: ModelSource) -> RowDataset:
    """Each pair as two whole texts. One that is too long is dropped, since the score is read at its end."""
    renderer = source.renderer
    encoder = RowEncoder(renderer, config.data, source.spec.context_length)
    cut = encoder.max_length if all(is_mock(each.path) for each in config.data.train) else None  # those overflow it

    def pair(row: FileRow, remarks: set[str]) -> Example:
        row_formats.check_weight(row)
        sides = [with_images(side, row, None) for side in row_formats.pair(row, encoder.raw)]
        chosen, rejected = (np.array(renderer.whole(side)[:cut], np.int32) for side in sides)
        if max(len(chosen), len(rejected)) > encoder.max_length:
            raise Dropped(f"longer than data.max_length ({encoder.max_length})")
        if np.array_equal(chosen, rejected):
            raise Dropped("chosen and rejected are the same")
        if renderer.tokenizer.pad_token_id in (chosen[-1], rejected[-1]):
            raise Dropped("it ends with the padding token, at which no score is read")
        if isinstance(written := renderer.as_written(sides[0]), TextRow) and not written.templated:
            renderer.has_plain_pairs = True
        sequences = TokenSequence.scored(chosen), TokenSequence.scored(rejected, reply=1)
        return Example(sequences, columns={"margin": torch.tensor([_margin(row, config.preference.margin)])})

    data = RowDataset.read(config, encoder.converter(pair, "scored pair", cut, config.preference.margin))
    if renderer.has_plain_pairs:
        source.config[SCORED_AT_EOS] = True
    return data


def train(config: RewardModelConfig, run: Run) -> None:
    loss = BradleyTerryLoss(config.preference)
    evaluate = partial(run.policy().evaluate, loss=loss)
    for pairs in run.steps(evaluate, train_loss=evaluate):
        run.update(pairs, loss)


def _margin(row: FileRow, default: float) -> float:
    """The lead that a row wants for its chosen reply."""
    if row.get("margin") in (None, ""):
        return default
    try:
        if math.isfinite(margin := float(row["margin"])) and abs(margin) < 1e30:
            return margin
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"margin must be a number, with a point for any decimals, not {row['margin']!r:.60}")
