"""Megatron's blend: each sample comes from the source that is furthest behind its weight."""

import math
from collections.abc import Sequence

import numpy as np

from drivetrain.data.corpus.cache import Arrays, Cache
from drivetrain.data.corpus.samples import Samples, TokenWindow
from drivetrain.seeds import derive_seed

_LANE = 4096  # samples between two recorded counts
_CELLS = 2**16  # lanes times sources that advance together, which stay in a core's cache
_LEAD = 64  # steps that a guess gets, to fall in with the true sequence


def normalized(weights: Sequence[float]) -> list[float]:
    """The weights scaled to a sum of 1, with Megatron's rounding."""
    return (np.array(weights, np.float64) / np.sum(np.array(weights, np.float64))).tolist()


class BlendedSamples:
    """The samples of several sources, interleaved by weight as in Megatron's `BlendedDataset`."""

    def __init__(self, sources: list[Samples], weights: Sequence[float], count: int, cache: Cache) -> None:
        self.sources, self.count, shares = sources, count, normalized(weights)
        names = ("choices", "taken")
        self._choices, self._taken = cache.arrays("blend", (shares, count), names, lambda: choose(shares, count))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> TokenWindow:
        lane, step = divmod(index, self._choices.shape[1])
        source = self._choices[lane, step]
        before = int(self._taken[lane, source]) + np.count_nonzero(self._choices[lane, :step] == source)
        # Where rounding asks a tiny source for more than it has, Megatron fails.
        return self.sources[source][before % len(self.sources[source])]


class RepeatedSamples:
    """Samples that go on past their end, where Megatron would run out.

    Each later epoch strides through them another way.
    """

    def __init__(self, samples: Samples, count: int, seed: int | None) -> None:
        self.samples, self.count, self.seed = samples, count, seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> TokenWindow:
        size = len(self.samples)
        epoch, place = divmod(index, size)
        if not epoch or self.seed is None:
            return self.samples[place]
        stride = derive_seed(self.seed, "stride", epoch)
        while math.gcd(stride, size) > 1:
            stride += 1
        return self.samples[(stride * place + derive_seed(self.seed, "shift", epoch)) % size]


def choose(weights: list[float], count: int, length: int = _LANE) -> Arrays:
    """The source of each sample, in lanes, and how many each source has given before each lane.

    Each choice depends on all before it, but only through those counts. So the lanes run side by side from guessed
    counts, and one runs again whenever it did not start where its predecessor ended. The result is exact.
    """
    shares, length = np.array(weights), min(length, count)
    firsts = np.arange(0, count, length)
    choices = np.empty((len(firsts), length), np.min_scalar_type(len(shares)))
    earlier = np.maximum(firsts - _LEAD, 0)
    taken = _guess(shares, earlier)
    _advance(shares, earlier, taken, _LEAD)
    taken[firsts < _LEAD] = 0
    ends, stale = np.empty_like(taken), np.arange(len(firsts))
    while len(stale):
        for lanes in np.array_split(stale, min(len(stale), -(-len(stale) * len(shares) // _CELLS))):
            state = taken[lanes]
            choices[lanes] = _advance(shares, firsts[lanes], state, length).T
            ends[lanes] = state
        stale = 1 + np.flatnonzero((taken[1:] != ends[:-1]).any(1))
        taken[stale] = ends[stale - 1]
    return {"choices": choices, "taken": taken.astype(np.int64)}


def _guess(shares: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """[lanes, sources]: the whole numbers that are nearest to the shares of each step count."""
    exact = steps[:, None] * shares
    taken = np.floor(exact)
    return taken + ((taken - exact).argsort(1).argsort(1) < (steps - taken.sum(1))[:, None])


def _advance(shares: np.ndarray, firsts: np.ndarray, taken: np.ndarray, steps: int) -> np.ndarray:
    """Makes that many choices in each lane, and returns them as [steps, lanes]. It counts in `taken` itself."""
    choices = np.empty((steps, len(firsts)), np.min_scalar_type(len(shares)))
    rows, flat, behind = np.arange(len(firsts)) * len(shares), taken.reshape(-1), np.empty_like(taken)
    for step in range(steps):
        np.multiply(np.maximum(firsts + float(step), 1)[:, None], shares, out=behind)
        choices[step] = chosen = np.subtract(behind, taken, out=behind).argmax(1)
        flat[rows + chosen] += 1
    return choices
