"""Which examples each step trains on: a function of the seed and the step, so a run needs no data cursor."""

import math

import numpy as np

from drivetrain.data.example import Example
from drivetrain.seeds import derive_seed


class Order:
    """An epoch has as many examples as the sources together, shared among them by weight."""

    def __init__(
        self, sources: list[list[Example]], weights: tuple[float, ...] | None, batch_size: int, seed: int | None
    ) -> None:
        """With no seed, each source keeps its own order."""
        self.sources, self.batch_size, self.seed = sources, batch_size, seed
        self.weighted = weights is not None
        self.counts = [len(source) for source in sources]
        if weights is not None:
            self.counts = apportion(sum(n for n, weight in zip(self.counts, weights, strict=True) if weight), weights)
        self.steps_per_epoch = math.ceil(sum(self.counts) / batch_size)
        self._cached: tuple[int, list[Example]] = (-1, [])

    def batch(self, step: int) -> list[Example]:
        """The examples of a step, or of a round of steps, counted from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if self._cached[0] != epoch:
            self._cached = epoch, self._epoch(epoch)
        return self._cached[1][index * self.batch_size : (index + 1) * self.batch_size]

    def _epoch(self, epoch: int) -> list[Example]:
        drawn = [example for source in range(len(self.sources)) for example in self._draw(source, epoch)]
        if self.seed is not None:
            order = permutation(len(drawn), self.seed, "epoch", epoch)
        elif self.weighted:
            order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / max(n, 1) for n in self.counts]), kind="stable")
        else:
            return drawn
        return [drawn[index] for index in order]

    def _draw(self, source: int, epoch: int) -> list[Example]:
        """A source goes on where the last epoch left it, so no row repeats before all its rows were seen."""
        examples, count = self.sources[source], self.counts[source]
        drawn: list[Example] = []
        while len(drawn) < count:
            lap, start = divmod(epoch * count + len(drawn), len(examples))
            order = np.arange(len(examples))
            if self.seed is not None:
                order = permutation(len(examples), self.seed, "source", source, lap)
            drawn += [examples[index] for index in order[start : start + count - len(drawn)]]
        return drawn


def permutation(count: int, *keys: int | str) -> np.ndarray:
    """Sorts raw PCG64 output, which numpy keeps the same across its releases; its shuffles may change."""
    return np.argsort(np.random.PCG64(derive_seed(*keys)).random_raw(count), kind="stable")


def apportion(total: int, weights: tuple[float, ...]) -> list[int]:
    """Whole numbers that add up to the total, as near to the weights' proportions as can be."""
    shares = np.array(weights) / max(weights)
    exact = total * shares / shares.sum()
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()
