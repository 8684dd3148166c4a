"""A step's examples, of which a rank reads only those that it works on."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from drivetrain.data.example import Example
from drivetrain.data.lazy import LazyExamples
from drivetrain.data.microbatches import Placement, StepPlan
from drivetrain.data.sizes import Sizes, size_table


class Totals(NamedTuple):
    """The sums over a step's examples that its metrics need."""

    tokens: int
    targets: int
    macs: float  # of a forward pass over each sequence


@dataclass
class StepNotes:
    """What engines have worked out about a batch. It holds whatever columns are added to the examples."""

    plans: dict[object, StepPlan] = field(default_factory=dict)  # by all else that a plan depends on
    totals: Totals | None = None


class StepBatch(Sequence[Example]):
    """Examples that are planned from a table of their sizes, and each read when it is first asked for.

    A size may be an upper bound. An example without sequences is passed over. The batch pickles as a list.
    """

    def __init__(self, read: Callable[[int], Example], table: np.ndarray, if_no_targets: str = "") -> None:
        """`read` takes an index into the `size_table`. `if_no_targets` is the error for training on no target."""
        self._read, self.table, self.if_no_targets = read, table, if_no_targets
        self.placement: Placement | None = None
        """The ranks that the examples must stay on, as only those have their columns."""
        self.notes = StepNotes()
        self._examples: dict[int, Example] = {}
        self._lock, self._reads_ahead = threading.Lock(), False

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "StepBatch":
        if isinstance(examples, StepBatch):
            return examples
        return cls(examples.__getitem__, table_of(examples))

    def read_ahead(self, indices: list[int]) -> None:
        """Starts reading these examples in a thread. An error shows when the example is asked for."""

        def read() -> None:
            with suppress(Exception):
                for index in indices:
                    self[index]

        if not self._reads_ahead:
            self._reads_ahead = True
            threading.Thread(target=read, name="reading ahead", daemon=True).start()

    def derived(self, make: Callable[[int], Example], table: np.ndarray) -> "StepBatch":
        """Other examples, one for each of these, on the same ranks."""
        batch = StepBatch(make, table, self.if_no_targets)
        batch.placement = self.placement
        return batch

    def with_columns(self, columns: Callable[[int], Mapping[str, Tensor]]) -> "StepBatch":
        """The same examples, each with the further columns that the function gives for its index."""

        def make(index: int) -> Example:
            example = self[index]
            return replace(example, columns={**example.columns, **columns(index)})

        batch = self.derived(make, self.table)
        batch.notes = self.notes
        return batch

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            part = StepBatch(lambda at: self[chosen[at]], self.table[index])
            part.placement = self.placement and self.placement.restricted(chosen, len(self))
            return part
        if chosen not in self._examples:
            with self._lock:  # the thread may be at this very example
                if chosen not in self._examples:
                    self._examples[chosen] = self._read(chosen)
        return self._examples[chosen]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def has_images(examples: Sequence[Example]) -> bool:
    if isinstance(examples, StepBatch):
        return bool(Sizes(*examples.table.T).image_values.any())
    return any(sequence.images for example in examples for sequence in example.sequences)


def table_of(examples: Sequence[Example]) -> np.ndarray:
    """The examples' `size_table`. Lazy ones are not read for it."""
    if isinstance(examples, LazyExamples):
        return examples.table[examples.number_array]
    return examples.table if isinstance(examples, StepBatch) else size_table(examples)
