"""What a run trains on, batch by batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, count, islice
from types import MappingProxyType
from typing import Protocol, Self

from drivetrain.checkpoints.megatron.optimizer import MegatronOptimizer
from drivetrain.config.recipe import RecipeConfig
from drivetrain.console import log
from drivetrain.data.account import Convert
from drivetrain.data.dataset import Dataset, load_dataset
from drivetrain.data.example import Example
from drivetrain.data.lazy import LazyExamples
from drivetrain.data.sampler import BatchSampler
from drivetrain.data.sizes import Sizes
from drivetrain.data.step_batch import StepBatch

_SAMPLE = 256


class BatchSource(Protocol):
    """A run's data: the batch of each step, and the held-out sets."""

    epoch_size: int
    batches_per_epoch: float
    start_step: int = 0
    """The steps that a Megatron checkpoint has taken already, where the run goes on from one."""

    commits: Mapping[str, str] = MappingProxyType({})
    """Those at which its hub datasets were read."""

    valid: Sequence[Example]
    test: Sequence[Example]

    def batch(self, number: int) -> list[Example]:
        """The examples of a step, or of a round of steps, counted from 1. They follow from that number alone."""

    def step_batch(self, number: int) -> Sequence[Example]:
        """That batch as a run takes it. If it is a `StepBatch`, each rank reads only its own examples."""
        return self.batch(number)

    def fingerprint(self) -> str:
        """A hash that changes with whatever changes a batch."""

    def announce(self, epochs: float, context: int) -> None:
        """Says what the user should know before the first step, given the model's context."""

    def optimizer_state(self) -> MegatronOptimizer | None:
        """The optimizer's state at `start_step`, if the run takes that over."""
        return None

    def first_examples(self, number: int) -> Iterator[Example]:
        """The first training examples in order, from the first epoch only."""
        return islice(chain.from_iterable(map(self.batch, count(1))), min(number, self.epoch_size))

    def sample(self) -> list[Example]:
        """Examples from which to estimate a step's cost. Without any, each is taken to be as long as it may be."""
        return []

    @property
    def longest(self) -> int:
        """The length of the longest sequence, or 0 if that is not known beforehand."""
        return 0


def total_steps(config: RecipeConfig, data: BatchSource) -> int:
    """The run's length in optimizer steps."""
    batches = config.batches or math.ceil(round((config.train.epochs or 1) * data.batches_per_epoch, 6))
    return config.train.steps or batches * config.steps_per_round


class RowDataset(BatchSource):
    """Rows that were all tokenised before the first step, and wait on disk."""

    def __init__(self, config: RecipeConfig, data: Dataset) -> None:
        self.settings, self.data, self.valid, self.test = config.data, data, data.valid, data.test
        seed = config.train.seed if config.data.shuffle else None
        self.order = BatchSampler(data.train, config.data.weights, config.train.batch_size, seed)
        self.epoch_size, self.batches_per_epoch = sum(self.order.counts), float(self.order.steps_per_epoch)

    @classmethod
    def read(cls, config: RecipeConfig, convert: Convert) -> Self:
        return cls(config, load_dataset(config.data, convert, config.train.seed))

    def __iter__(self) -> Iterator[Example]:
        return iter(self.data)

    def batch(self, number: int) -> list[Example]:
        return self.order.batch(number)

    def step_batch(self, number: int) -> Sequence[Example]:
        """Prompts come as a list, since every rank needs all of them with their replies."""
        batch = StepBatch.of(self._trained.take(self.order.numbers(number)))
        return batch if Sizes(*batch.table.T).targets[0] else list(batch)

    @cached_property
    def _trained(self) -> LazyExamples:
        return self.data.train[0].joined(self.data.train)

    def fingerprint(self) -> str:
        return self.data.survey.fingerprint

    @property
    def trained_fingerprint(self) -> str:
        """A fingerprint that leaves out the held-out sets."""
        return self.data.survey.trained_fingerprint

    def sample(self) -> list[Example]:
        """Some examples from all over the data, and the largest."""
        parts, (source, place) = self.order.sources, self.data.survey.largest
        each = math.ceil(_SAMPLE / len(parts))
        spread = [part[at] for part in parts for at in range(0, len(part), math.ceil(len(part) / each) or 1)]
        return [*spread, parts[source][place]]

    @property
    def longest(self) -> int:
        return self.data.survey.longest

    def announce(self, epochs: float, context: int) -> None:
        if self.order.weighted:
            for data, examples, drawn in zip(self.settings.train, self.order.sources, self.order.counts, strict=True):
                log.info(f"{data.path}: each example is seen about {epochs * drawn / len(examples):.3g} times")
        if self.longest > context:
            log.warning(f"an example has {self.longest:,} tokens, but the model's context is {context:,}")
