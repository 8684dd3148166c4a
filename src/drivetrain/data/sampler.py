"""Which examples each step trains on: a function of the seed and the step, so a run needs no data cursor."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from drivetrain.data.example import Example
from drivetrain.seeds import derive_seed


class BatchSampler:
    """Deals the examples of several sources into batches.

    An epoch has as many examples as the sources together, shared among them by weight.
    """

    def __init__(
        self, sources: Sequence[Sequence[Example]], weights: tuple[float, ...] | None, batch_size: int, seed: int | None
    ) -> None:
        """With no seed, each source keeps its own order."""
        self.sources, self.batch_size, self.seed = sources, batch_size, seed
        self.weighted = weights is not None
        self.counts = [len(source) for source in sources]
        if weights is not None:
            self.counts = apportion(sum(n for n, weight in zip(self.counts, weights, strict=True) if weight), weights)
        self.steps_per_epoch = math.ceil(sum(self.counts) / batch_size)
        self._starts = np.cumsum([0, *map(len, sources)])  # examples are numbered through all the sources
        self._cached = -1, np.arange(0)

    def batch(self, step: int) -> list[Example]:
        """The examples of a step, or of a round of steps, counted from 1."""
        numbers = self.numbers(step)
        sources = np.searchsorted(self._starts, numbers, side="right") - 1
        return [self.sources[source][at] for source, at in zip(sources, numbers - self._starts[sources], strict=True)]

    def numbers(self, step: int) -> np.ndarray:
        """The indices of those examples in all the sources, end to end."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if self._cached[0] != epoch:
            self._cached = epoch, self._epoch(epoch)
        return self._cached[1][index * self.batch_size : (index + 1) * self.batch_size]

    def _epoch(self, epoch: int) -> np.ndarray:
        """The numbers of an epoch's examples, in order."""
        drawn = np.concatenate([cycle for source in range(len(self.sources)) for cycle in self._draw(source, epoch)])
        if self.seed is not None:
            return drawn[permutation(len(drawn), self.seed, "epoch", epoch)]
        if self.weighted:
            places = np.concatenate([(np.arange(n) + 0.5) / max(n, 1) for n in self.counts])
            return drawn[np.argsort(places, kind="stable")]
        return drawn

    def _draw(self, source: int, epoch: int) -> Iterator[np.ndarray]:
        """A source's examples for an epoch.

        A source goes on where the last epoch left it, so no row repeats before all its rows were seen.
        """
        size, count, drawn = len(self.sources[source]), self.counts[source], 0
        while drawn < count:
            cycle, start = divmod(epoch * count + drawn, size)
            order = np.arange(size) if self.seed is None else permutation(size, self.seed, "source", source, cycle)
            numbers = order[start : start + count - drawn] + self._starts[source]
            yield numbers
            drawn += len(numbers)


def permutation(count: int, *keys: int | str) -> np.ndarray:
    """A seeded order of `count` items.

    It sorts raw PCG64 output, which numpy keeps the same across its releases; its shuffles may change.
    """
    values = np.random.PCG64(derive_seed(*keys)).random_raw(count)
    ordered = values[order := np.argsort(values)]  # several times as fast as a stable sort, and the same without ties
    return np.argsort(values, kind="stable") if (ordered[1:] == ordered[:-1]).any() else order


def apportion(total: int, weights: tuple[float, ...]) -> list[int]:
    """Whole numbers that add up to the total, as near to the weights' proportions as can be."""
    shares = np.array(weights) / max(weights)
    exact = total * shares / shares.sum()
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()
