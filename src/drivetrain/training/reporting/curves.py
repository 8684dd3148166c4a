"""Named numbers by step, in bounded memory. Steps merge into stretches that keep their means and their extremes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Name = TypeVar("Name")


@dataclass(slots=True)
class Stretch:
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

    def __add__(self, other: "Stretch") -> "Stretch":
        low = min((self.low, self.low_step), (other.low, other.low_step))
        high = max((self.high, self.high_step), (other.high, other.high_step))
        sums = self.count + other.count, self.total + other.total, self.total_steps + other.total_steps
        return Stretch(*sums, *low, *high)


class Curves(Generic[Name]):
    def __init__(self, stretches: int, names: int) -> None:
        self._most_stretches, self._most_names = stretches, names
        self.width = 1
        """Steps in a stretch."""
        self.stretches: dict[int, dict[Name, Stretch]] = {}
        self.first: dict[Name, float] = {}
        self.last: dict[Name, float] = {}
        self.overflowed = False
        """Whether some names found no room."""

    def __iter__(self) -> Iterator[Name]:
        return iter(self.first)

    def add(self, step: int, values: dict[Name, float]) -> None:
        if not values.keys() <= self.first.keys():
            values = self._admitted(values)
        self.last |= values
        stretches = self.stretches.setdefault((step - 1) // self.width, {})
        for name, value in values.items():
            if (stretch := stretches.get(name)) is None:
                stretches[name] = Stretch(1, value, step, value, step, value, step)
                continue
            # Not through `+`, as this runs for every number of every step.
            stretch.count += 1
            stretch.total += value
            stretch.total_steps += step
            if value < stretch.low:
                stretch.low, stretch.low_step = value, step
            elif value > stretch.high:
                stretch.high, stretch.high_step = value, step
        while len(self.stretches) > self._most_stretches:
            self._widen()

    def curve(self, name: Name) -> list[Stretch]:
        return [each[name] for _, each in sorted(self.stretches.items()) if name in each]

    def total(self, name: Name) -> float:
        return sum(stretch.total for stretch in self.curve(name))

    def varies(self, name: Name) -> bool:
        return any(not stretch.low == stretch.high == self.first[name] for stretch in self.curve(name))

    def _admitted(self, values: dict[Name, float]) -> dict[Name, float]:
        for name, value in values.items():
            if len(self.first) < self._most_names:
                self.first.setdefault(name, value)
        self.overflowed |= not values.keys() <= self.first.keys()
        return {name: value for name, value in values.items() if name in self.first}

    def _widen(self) -> None:
        narrow, self.stretches, self.width = self.stretches, {}, self.width * 2
        for index, stretches in narrow.items():
            wide = self.stretches.setdefault(index // 2, {})
            for name, stretch in stretches.items():
                wide[name] = wide[name] + stretch if name in wide else stretch
