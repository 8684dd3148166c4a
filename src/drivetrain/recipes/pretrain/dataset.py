"""Pretraining's dataset: the samples of each step, and the held-out sets."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np

from drivetrain.checkpoints.megatron.optimizer import MegatronOptimizer
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.corpus import BlendWeights
from drivetrain.config.data import DataSource
from drivetrain.console import log, plural
from drivetrain.data.corpus.blended import BlendedDataset, SampleOptions
from drivetrain.data.corpus.cache import name_of
from drivetrain.data.corpus.fim import FimTransform
from drivetrain.data.corpus.indexed import CorpusSplit
from drivetrain.data.corpus.listing import with_listed
from drivetrain.data.corpus.sample import sample_of
from drivetrain.data.corpus.samples import MockSamples, Samples
from drivetrain.data.example import Example
from drivetrain.data.lazy import LazyExamples
from drivetrain.data.sizes import Sizes
from drivetrain.data.step_batch import StepBatch
from drivetrain.errors import InputError, LateInputError
from drivetrain.recipes.pretrain.batch_schedule import BatchSchedule
from drivetrain.recipes.pretrain.config import PretrainConfig
from drivetrain.recipes.pretrain.corpora import CorpusLoader
from drivetrain.recipes.pretrain.megatron_resume import announce_resume, optimizer_state, steps_done
from drivetrain.seeds import derive_seed
from drivetrain.training.batch_source import BatchSource

Splits = list[list[CorpusSplit]]
"""For each corpus of a source, its part for each share of `data.split`."""

_USUAL_EVAL = 1024
_MOCK = 1024  # samples in an epoch
_NO_TARGETS = "all of this step's tokens are data.eod, which data.mask_eod leaves out"
_SPLITS = {"train": "training", "valid": "validation", "test": "test"}


class PretrainDataset(BatchSource):
    """The batches of `pretrain`, with its validation and test sets."""

    def __init__(self, config: PretrainConfig, source: ModelSource) -> None:
        self.config, self.settings = config, with_listed(config.data)
        if "max_length" not in config.data.model_fields_set and source.spec.context_length < self.settings.max_length:
            self.settings = self.settings.model_copy(update={"max_length": source.spec.context_length})
        settings = self.settings
        needs_eod = settings.mask_eod or settings.reset_positions or settings.isolate or settings.eod is not None
        self.loader = CorpusLoader(settings, source, needs_eod or bool(config.fim.rate))
        self.eod = self.loader.eod if needs_eod else None
        self.fim = FimTransform(config.fim, source.tokenizer, self.loader.eod) if config.fim.rate else None
        self._keys: list[object] = [self.eod, self.fim and self.fim.marks]

        found = [self.loader.parts(entry, settings.hub_split, settings.shares) for entry in settings.train]
        self.blend = self._blend("train", found, 0, settings.weights)
        self.epoch_size = self.blend.epoch_size if self.blend else _MOCK
        epochs = config.train.epochs or 1
        self.batches = BatchSchedule(config.train, max(1, math.floor(round(epochs * self.epoch_size, 6))))
        self.start_step = steps_done(config, source, self.batches)
        if config.train.resume_source:
            self._keys.append(self.start_step)
        self.samples = self._draw(self.blend, self.batches.samples, "train")
        seen = self.batches.samples / self.epoch_size if config.train.steps or config.train.samples else epochs
        self.batches_per_epoch = self.batches.steps / seen

        self.trained_fingerprint = name_of(self._keys)
        if settings.eod is not None:
            source.end_with(settings.eod)
        self.valid = self._held_out("valid", found, settings.valid, settings.valid_weights)
        self.test = self._held_out("test", found, settings.test, settings.test_weights)
        if not self.valid and (config.run.eval_every or config.run.keep_best):
            raise InputError(f"run.eval_every and run.keep_best need validation data, and {config.data.blend} has none")

    def optimizer_state(self) -> MegatronOptimizer | None:
        return optimizer_state(self.config, self.loader.source)

    def __iter__(self) -> Iterator[Example]:
        first, last = self.batches.of(self.start_step + 1), self.batches.of(self.batches.steps)
        return map(self._trained, range(first.start, last.stop))

    def batch(self, number: int) -> list[Example]:
        """The samples of a step. A sample whose inputs are all masked has nothing to learn, and is left out."""
        if not (samples := [each for each in map(self._trained, self.batches.of(number)) if each.sequences]):
            raise LateInputError(_NO_TARGETS)
        return samples

    def step_batch(self, number: int) -> StepBatch:
        numbers = self.batches.of(number)
        return StepBatch(lambda index: self._trained(numbers[index]), self.size_table(len(numbers)), _NO_TARGETS)

    def size_table(self, count: int) -> np.ndarray:
        """One for that many samples, with the most that a sample can have. It takes no memory."""
        length = self.settings.max_length
        sequences = length if self.settings.isolate else 1
        row = {"size": length, "targets": length, "unshared": length, "longest": length, "sequences": sequences}
        return np.broadcast_to([row.get(name, 0) for name in Sizes._fields], (count, len(Sizes._fields)))

    def first_examples(self, number: int) -> Iterator[Example]:
        return islice(self, number)

    @property
    def longest(self) -> int:
        return self.settings.max_length

    def fingerprint(self) -> str:
        return name_of(self._keys)

    def announce(self, epochs: float, context: int) -> None:
        """Says how much of each source the run will see."""
        length, count = self.settings.max_length, self.batches.samples
        log.info(f"{plural(count, 'sample')} of {'up to ' if self.settings.pack_documents else ''}{length:,} tokens")
        for part, seen in self.blend.epochs(count) if self.blend else ():
            log.info(f"{part.name}: {plural(len(part.tokens), 'token')} for training, seen for {seen:.3g} epochs")
        if self.config.train.resume_source:
            announce_resume(self.config, self.loader.source, self.batches, self.start_step)
        if not self.blend:
            log.warning("the data is mock, so this run learns nothing")
        if length > context:
            log.warning(f"data.max_length is {length:,}, but the model's context is {context:,}")

    def example(self, samples: Samples, index: int, fim: FimTransform | None = None) -> Example:
        """Reads one sample, and applies any fill-in-the-middle and the document masks."""
        try:
            drawn = samples[index]
            self.loader.check_ids(drawn.tokens, f"the sample at {drawn.origin},")
        except InputError as error:
            raise LateInputError(str(error)) from None
        tokens = drawn.tokens
        if fim:
            generator = np.random.RandomState(np.random.PCG64(derive_seed(self.config.train.seed, "fim", index)))
            length, ragged = self.settings.max_length + 1, self.settings.pack_documents
            tokens = fim(tokens.astype(np.int32), generator, length, ragged)
        return sample_of(tokens, drawn.origin, self.settings, self.eod)

    def _trained(self, index: int) -> Example:
        return self.example(self.samples, index, self.fim)

    def _blend(self, split: str, found: list[Splits], share: int, weights: BlendWeights) -> BlendedDataset | None:
        """The blend of each source's share for a split, or None for mock data.

        The corpora in a folder divide its weight by their sizes.
        """
        if not all(found):
            if len(found) > 1:
                raise InputError("mock data cannot be blended with other sources")
            return None
        parts, shares = [], []
        for corpora, weight in zip(found, weights or [1.0] * len(found), strict=True):
            for part in (each[share] for each in corpora if weight):
                if not part.tokens:
                    has = f"it has {plural(len(part.corpus.lengths), 'sequence')}"
                    why = f'data.split is "{self.settings.split}", and {has}' if part.corpus.size else "it is empty"
                    raise InputError(f"the {_SPLITS[split]} split of {part.name} has no tokens: {why}")
                parts.append(part)
                shares.append(weight * (len(part.tokens) / sum(len(each[share].tokens) for each in corpora)))
        self._keys.append((split, [part.key for part in parts], weights and shares))
        seed = self.config.train.seed if self.settings.shuffle else None
        options = SampleOptions(self.settings.max_length, self.settings.pack_documents, seed, self.loader.cache)
        return BlendedDataset(parts, shares if weights else None, options)

    def _draw(self, blend: BlendedDataset | None, count: int, split: str) -> Samples:
        """That many samples of a blend, or without one of mock data."""
        if blend:
            return blend.draw(count)
        vocabulary = self.loader.source.spec.vocab_size
        return MockSamples(count, self.settings.max_length, vocabulary, f"{split} {self.config.train.seed}")

    def _held_out(
        self, split: str, trained: list[Splits], entries: tuple[DataSource, ...], weights: BlendWeights
    ) -> "HeldOutSets":
        """The validation or test sets, from their own sources or from a share of the training ones."""
        share, limit = list(_SPLITS).index(split), self.settings.eval_samples
        found = {e.path: self.loader.parts(e, "validation" if split == "valid" else "test") for e in entries}
        if len(found) < len(entries):
            raise InputError(f"data.{split} names a source twice")
        if self.settings.shares[share]:
            blends = {split: self._blend(split, trained, share, self.settings.weights)}
        elif weights:
            blends = {split: self._blend(split, list(found.values()), 0, weights if len(found) > 1 else None)}
        else:
            blends = {name: self._blend(split, [corpora], 0, None) for name, corpora in found.items()}
        sets: dict[str, list[tuple[Samples, int]]] = {}
        for name, blend in blends.items():
            whole = [(samples, len(samples)) for samples in blend.whole()] if blend else []
            size = sum(count for _, count in whole) or self.config.train.batch_size
            blended = not blend or (blend.weights and len(whole) > 1)
            if whole and (limit == "all" or (not limit and size <= _USUAL_EVAL and not blended)):
                sets[name] = whole
            else:
                count = limit if isinstance(limit, int) else min(size, _USUAL_EVAL)
                sets[name] = [(self._draw(blend, count, split), count)]
        return HeldOutSets(self, sets)


@dataclass(frozen=True, eq=False)
class HeldOutSets(Sequence[Example]):
    """Sets of held-out samples, which are read only as they are scored."""

    dataset: PretrainDataset
    sets: dict[str, list[tuple[Samples, int]]]

    def examples(self, name: str) -> LazyExamples:
        """The samples of a set."""
        parts = self.sets[name]
        starts = [0, *accumulate(count for _, count in parts)]

        def read(number: int) -> Example:
            part = bisect_right(starts, number) - 1
            return self.dataset.example(parts[part][0], number - starts[part])

        return LazyExamples(read, self.dataset.size_table(starts[-1]), range(starts[-1]))

    def __len__(self) -> int:
        return sum(count for parts in self.sets.values() for _, count in parts)

    def __iter__(self) -> Iterator[Example]:
        return chain.from_iterable(map(self.examples, self.sets))

    def __getitem__(self, index: Any) -> Any:
        return next(islice(self, index, None))
