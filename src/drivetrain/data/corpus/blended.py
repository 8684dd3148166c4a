"""The sources of one split with their weights, put together as Megatron's builder does."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from drivetrain.data.corpus.blend import BlendedSamples, RepeatedSamples, normalized
from drivetrain.data.corpus.cache import Cache
from drivetrain.data.corpus.indexed import CorpusSplit
from drivetrain.data.corpus.samples import GptSamples, PackedSamples, Samples, SequentialSamples

_SURPLUS = 0.005  # a blend can take a little more from a source than its share


@dataclass(frozen=True)
class SampleOptions:
    """How a source's samples are drawn."""

    length: int
    packed: bool
    seed: int | None
    cache: Cache

    def samples(self, part: CorpusSplit, wanted: int = 1) -> Samples:
        return (PackedSamples if self.packed else GptSamples)(part, self.length, wanted, self.seed, self.cache)


class BlendedDataset:
    """The weighted sources of one split, from which any number of samples can be drawn."""

    def __init__(self, parts: list[CorpusSplit], weights: list[float] | None, options: SampleOptions) -> None:
        self.parts, self.weights, self.options = parts, weights and normalized(weights), options

    @cached_property
    def sizes(self) -> list[float]:
        """The samples in an epoch of each source."""
        if self.options.packed:
            return [len(self.options.samples(part)) for part in self.parts]
        sizes = [len(part.tokens) / self.options.length for part in self.parts]
        return [(len(p.tokens) - 1) // self.options.length or size for p, size in zip(self.parts, sizes, strict=True)]

    @property
    def epoch_size(self) -> int:
        return sum(map(math.ceil, self.sizes))

    def epochs(self, count: int) -> list[tuple[CorpusSplit, float]]:
        """How often each source is seen in that many samples."""
        shares = self.weights or normalized(list(map(math.ceil, self.sizes)))
        return [(p, count * share / size) for p, share, size in zip(self.parts, shares, self.sizes, strict=True)]

    def draw(self, count: int) -> Samples:
        """At least `count` samples, in an order that depends on that number."""
        options = self.options
        if self.weights:
            shares = [math.ceil(count * weight) for weight in self.weights]
            wanted = [math.ceil(share * (1 + _SURPLUS)) for share in shares]
            sources = list(map(options.samples, self.parts, wanted))
            return BlendedSamples(sources, self.weights, sum(shares), options.cache)
        if len(self.parts) == 1:
            return options.samples(self.parts[0], count)
        sources = [options.samples(part) for part in self.parts]
        sizes = list(map(len, sources))
        blend = BlendedSamples(sources, sizes, min(count, sum(sizes)), options.cache)
        return blend if len(blend) == count else RepeatedSamples(blend, count, options.seed)

    def whole(self) -> list[Samples]:
        """Each source once, in its own order. A lone token has to repeat."""
        plain = replace(self.options, seed=None)
        return [
            plain.samples(p) if plain.packed or len(p.tokens) < 2 else SequentialSamples(p, plain.length)
            for p in self.parts
        ]
