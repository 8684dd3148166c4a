"""The samples of one source: Megatron's windows over shuffled sequences, or whole documents."""

from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np

from drivetrain.data.corpus.cache import Arrays, Cache
from drivetrain.data.corpus.indexed import CorpusSplit
from drivetrain.data.mock import mock_ids
from drivetrain.data.sampler import permutation
from drivetrain.errors import InputError

_BLOCK = 2**16  # sequences at once


@dataclass(frozen=True)
class TokenWindow:
    """The tokens of one sample, and where they come from."""

    tokens: np.ndarray  # one more than the sample has inputs, in the file's own type
    origin: str


class Samples(Protocol):
    """Samples that can be read by their index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> TokenWindow: ...


class GptSamples:
    """The samples of Megatron's `GPTDataset`. Each has `length` + 1 tokens, and its last is the next one's first."""

    def __init__(self, part: CorpusSplit, length: int, wanted: int, seed: int | None, cache: Cache) -> None:
        """There are at least as many as are wanted, and at least an epoch's. With no seed, nothing is shuffled."""
        self.part, self.length, self.seed, size = part, length, seed, len(part.tokens)
        self.epochs = max(1, -(-(wanted * length + 1) // size))
        self.count, earlier = (self.epochs * size - 1) // length, ((self.epochs - 1) * size - 1) // length
        # A last epoch that is mostly left unread is shuffled apart, so that the others are seen in full.
        apart = self.epochs > 1 and wanted - earlier < int(0.8 * ((size - 1) // length))
        self._epoch_groups = [self.epochs - 1, 1] if apart else [self.epochs]
        self._runs = [range(earlier), range(earlier, self.count)] if apart else [range(self.count)]
        inputs, names = (part.key, length, self._epoch_groups, seed), ("order", "places", "offsets", "shuffle")
        self._order, self._places, self._offsets, self._shuffle = cache.arrays("index", inputs, names, self._build)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> TokenWindow:
        window = int(self._shuffle[index])
        sequences = self._order[int(self._places[window]) : int(self._places[window + 1]) + 1].astype(np.int64)
        starts, stops = self.part.starts(sequences), self.part.starts(sequences + 1)
        stops[-1] = starts[-1] + int(self._offsets[window + 1]) + 1
        starts[0] += int(self._offsets[window])
        return _read(self.part, starts, stops)

    def _build(self) -> Arrays:
        """Megatron's document, sample and shuffle indexes. The second is held as `places` and `offsets`."""
        generator, part = np.random.RandomState(self.seed or 0), self.part

        def shuffled(blocks: list[np.ndarray]) -> np.ndarray:
            for block in blocks if self.seed is not None else ():
                generator.shuffle(block)
            return np.concatenate(blocks) if len(blocks) > 1 else blocks[0]

        sequences = np.arange(len(part.sequences), dtype=np.min_scalar_type(len(part.sequences)))
        order = shuffled([np.tile(sequences, epochs) for epochs in self._epoch_groups])
        shuffle = shuffled([np.arange(r.start, r.stop, dtype=np.min_scalar_type(self.count)) for r in self._runs])
        lengths = np.diff(part.starts(np.arange(len(sequences) + 1)))
        places = np.empty(self.count + 1, np.min_scalar_type(len(order)))
        offsets = np.empty(self.count + 1, np.min_scalar_type(lengths.max()))
        end = 0
        for first in range(0, len(order), _BLOCK):
            bounds = np.append(end, lengths[order[first : first + _BLOCK]]).cumsum()
            windows, end = -(-bounds // self.length), bounds[-1]  # how many start before each sequence
            found, block = np.repeat(np.arange(len(bounds) - 1), np.diff(windows)), slice(windows[0], windows[-1])
            places[block] = first + found
            offsets[block] = np.arange(block.start, block.stop) * self.length - bounds[found]
        return {"order": order, "places": places, "offsets": offsets, "shuffle": shuffle}


class SequentialSamples:
    """Windows that predict every token but the first once, in the file's order. The last may be short."""

    def __init__(self, part: CorpusSplit, length: int) -> None:
        self.part, self._starts = part, part.tokens[:-1:length]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> TokenWindow:
        start = np.array([self._starts[index]])
        return _read(self.part, start, np.minimum(start + self._starts.step + 1, self.part.tokens.stop))


class PackedSamples:
    """Samples of whole documents.

    Each takes the next ones while they fit in `length` + 1 tokens. A longer one is cut in pieces first.
    """

    def __init__(self, part: CorpusSplit, length: int, wanted: int, seed: int | None, cache: Cache) -> None:
        self.part, self.room, self.wanted, self.seed = part, length + 1, wanted, seed
        inputs, names = (part.key, length, wanted, seed), ("bounds", "order", "firsts")
        self._bounds, self._order, self._firsts = cache.arrays("packing", inputs, names, self._build)

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def __getitem__(self, index: int) -> TokenWindow:
        pieces = self._order[self._firsts[index] : self._firsts[index + 1]]
        return _read(self.part, self._bounds[pieces], self._bounds[pieces + 1])

    def _build(self) -> Arrays:
        """The bounds of the pieces, their order over all epochs, and the first piece of each sample."""
        corpus, tokens = self.part.corpus, self.part.tokens
        whole = np.unique(corpus.offsets(corpus.documents).clip(tokens.start, tokens.stop))
        cuts = -(-np.diff(whole) // self.room)
        within = np.arange(cuts.sum()) - np.repeat(cuts.cumsum() - cuts, cuts)
        bounds = np.append(np.repeat(whole[:-1], cuts) + within * self.room, tokens.stop)
        bounds[:-1] -= (np.diff(bounds) == 1) & (within > 0)  # a lone token has nothing to predict
        sizes, orders, firsts, samples = np.diff(bounds), [], [], 0
        if not len(kept := np.flatnonzero(sizes > 1)):
            raise InputError(f"{self.part.name} has no document of two tokens or more to pack")
        for epoch in count():
            order = kept if self.seed is None else kept[permutation(len(kept), self.seed, "packing", epoch)]
            orders.append(order)
            firsts.append(self._fill(sizes[order]) + epoch * len(kept))
            if (samples := samples + len(firsts[-1])) >= self.wanted:
                break
        firsts.append(np.array([len(orders) * len(kept)]))
        return {"bounds": bounds, "order": np.concatenate(orders), "firsts": np.concatenate(firsts)}

    def _fill(self, sizes: np.ndarray) -> np.ndarray:
        """The first piece of each sample."""
        ends = sizes.cumsum()
        following = np.searchsorted(ends, ends - sizes + self.room, side="right").data
        starts, piece = np.zeros(len(sizes), bool), 0
        while piece < len(sizes):
            starts[piece], piece = True, following[piece]
        return np.flatnonzero(starts)


@dataclass(frozen=True)
class MockSamples:
    """Samples of random ids."""

    count: int
    length: int
    vocab_size: int
    key: str

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> TokenWindow:
        return TokenWindow(mock_ids(self.length + 1, self.vocab_size, self.key, index), "mock")


def _read(part: CorpusSplit, starts: np.ndarray, stops: np.ndarray) -> TokenWindow:
    tokens = part.corpus.read(list(zip(starts.tolist(), (stops - starts).tolist(), strict=True)))
    return TokenWindow(tokens, f"{part.name}, token {starts[0]:,}")
