"""Examples that are read only when they are asked for, so that each rank can read just its own."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from drivetrain.data.example import Example

Numbers = range | np.ndarray


class LazyExamples(Sequence[Example]):
    """Some of a dataset's examples, by their numbers in it. Each look-up reads one. It pickles as a list."""

    def __init__(self, read: Callable[[int], Example], table: np.ndarray, numbers: Numbers) -> None:
        """`table` is the whole dataset's `size_table`."""
        self.read, self.table, self.numbers = read, table, numbers

    def take(self, places: np.ndarray) -> "LazyExamples":
        """Those at these indices."""
        numbers = self.numbers
        chosen = numbers.start + places * numbers.step if isinstance(numbers, range) else numbers[places]
        return LazyExamples(self.read, self.table, chosen)

    def joined(self, parts: Sequence["LazyExamples"]) -> "LazyExamples":
        """Some parts of the same dataset, end to end."""
        if len(parts) == 1:
            return parts[0]
        return LazyExamples(self.read, self.table, np.concatenate([np.arange(0), *(p.number_array for p in parts)]))

    @property
    def number_array(self) -> np.ndarray:
        numbers = self.numbers
        return np.arange(numbers.start, numbers.stop, numbers.step) if isinstance(numbers, range) else numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyExamples(self.read, self.table, self.numbers[index])
        return self.read(int(self.numbers[index]))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
