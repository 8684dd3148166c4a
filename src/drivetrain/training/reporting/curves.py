"""Named numbers by step, in bounded memory. Steps merge into buckets that keep their means and their extremes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key")


@dataclass(slots=True)
class Bucket:
    """One metric over some consecutive steps: enough for its mean, and its extremes with their steps."""

    count: int
    total: float
    total_steps: int
    low: float
    low_step: int
    high: float
    high_step: int

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def middle(self) -> int:
        return self.total_steps // self.count

    def __add__(self, other: "Bucket") -> "Bucket":
        low = min((self.low, self.low_step), (other.low, other.low_step))
        high = max((self.high, self.high_step), (other.high, other.high_step))
        sums = self.count + other.count, self.total + other.total, self.total_steps + other.total_steps
        return Bucket(*sums, *low, *high)


class Curves(Generic[Key]):
    """Metrics by step, in at most `buckets` buckets and under at most `names` names.

    When the buckets run out, neighbours merge and each is twice as wide.
    """

    def __init__(self, buckets: int, names: int) -> None:
        self._max_buckets, self._max_names = buckets, names
        self.width = 1
        """Steps in a bucket."""
        self.buckets: dict[int, dict[Key, Bucket]] = {}
        self.first: dict[Key, float] = {}
        self.last: dict[Key, float] = {}
        self.overflowed = False
        """Whether some names found no room."""

    def __iter__(self) -> Iterator[Key]:
        return iter(self.first)

    def add(self, step: int, values: dict[Key, float]) -> None:
        """Records one step's values."""
        if not values.keys() <= self.first.keys():
            values = self._admitted(values)
        self.last |= values
        buckets = self.buckets.setdefault((step - 1) // self.width, {})
        for name, value in values.items():
            if (bucket := buckets.get(name)) is None:
                buckets[name] = Bucket(1, value, step, value, step, value, step)
                continue
            # Not through `+`, as this runs for every number of every step.
            bucket.count += 1
            bucket.total += value
            bucket.total_steps += step
            if value < bucket.low:
                bucket.low, bucket.low_step = value, step
            elif value > bucket.high:
                bucket.high, bucket.high_step = value, step
        while len(self.buckets) > self._max_buckets:
            self._widen()

    def curve(self, name: Key) -> list[Bucket]:
        """A metric's buckets, in the order of their steps."""
        return [each[name] for _, each in sorted(self.buckets.items()) if name in each]

    def total(self, name: Key) -> float:
        return sum(bucket.total for bucket in self.curve(name))

    def varies(self, name: Key) -> bool:
        """Whether a metric ever differed from its first value."""
        return any(not bucket.low == bucket.high == self.first[name] for bucket in self.curve(name))

    def _admitted(self, values: dict[Key, float]) -> dict[Key, float]:
        """The values whose names are known or still find room."""
        for name, value in values.items():
            if len(self.first) < self._max_names:
                self.first.setdefault(name, value)
        self.overflowed |= not values.keys() <= self.first.keys()
        return {name: value for name, value in values.items() if name in self.first}

    def _widen(self) -> None:
        """Merges each two neighbouring buckets."""
        narrow, self.buckets, self.width = self.buckets, {}, self.width * 2
        for index, buckets in narrow.items():
            wide = self.buckets.setdefault(index // 2, {})
            for name, bucket in buckets.items():
                wide[name] = wide[name] + bucket if name in wide else bucket
