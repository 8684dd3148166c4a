"""What a user's recipe needs once torch is loaded: its data, and a loss made from a function."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.recipe import ReferenceRecipeConfig
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example
from drivetrain.data.packing import PackedBatch
from drivetrain.engine.losses import Loss
from drivetrain.errors import InputError
from drivetrain.training.batch_source import RowDataset


class _ListedRows(RowDataset):
    """Rows whose batches are plain lists, as a user's loop may do anything with one."""

    def step_batch(self, number: int) -> list[Example]:
        return self.batch(number)


def read_conversations(config: ReferenceRecipeConfig, source: ModelSource) -> RowDataset:
    encoder = RowEncoder(source.renderer, config.data, source.spec.context_length)
    return _ListedRows.read(config, encoder.converter(encoder.supervised, "supervised"))


def read_pairs(config: ReferenceRecipeConfig, source: ModelSource) -> RowDataset:
    encoder = RowEncoder(source.renderer, config.data, source.spec.context_length)
    return _ListedRows.read(config, encoder.converter(encoder.pair, "pair"))


class FunctionLoss(Loss):
    """The mean, over a whole step, of a function's value for each example or for each target.

    The function cannot reduce its values itself, since it sees only a microbatch.
    """

    verify_floor = 1.0

    def __init__(self, function: Callable[[Tensor, PackedBatch], Tensor], per: Literal["example", "token"]) -> None:
        if per not in ("example", "token"):
            raise InputError(f'a loss is per "example" or per "token", not {per!r:.40}')
        self.__wrapped__, self.per, self.weights = function, per, {"loss": 1.0}

    def counts(self, examples: list[Example]) -> dict[str, int]:
        return {"loss": len(examples) if self.per == "example" else sum(example.target_count for example in examples)}

    def sums(self, logprobs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
        values = self.__wrapped__(logprobs, batch)
        count = batch.num_examples if self.per == "example" else len(logprobs)
        if not isinstance(values, Tensor) or values.shape != (count,):
            found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"the loss must give one value for each {self.per} of its microbatch, here {count}, and gave {found}; "
                "leave out any mean or sum, which is taken over the whole step"
            )
        if torch.is_grad_enabled() and not values.requires_grad:
            raise InputError("the loss does not depend on the log-probabilities, so it has no gradient")
        return {"loss": values.sum()}
