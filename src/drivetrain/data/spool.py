"""Keeps what is read from a dataset in a temporary file, so that the dataset need not fit in memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Generic, TypeVar

import numpy as np

from drivetrain.errors import RunError, first_line

Item = TypeVar("Item")

IN_MEMORY = 2**20  # bytes; up to here no file is made


class Spool(Generic[Item]):
    """A list of pickled items in a temporary file.

    The file has no name: nobody else can write the pickles in it, and not even a crash leaves it behind.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115 - it lives as long as this object
        self._offsets = array("q", [0])
        weakref.finalize(self, _close, self._file)

    def add(self, items: Iterable[Item]) -> "Spooled[Item]":
        """Appends items, and gives a view of them. Any `OSError` is taken for a failure to write."""
        first = len(self._offsets) - 1
        self._file.seek(0, os.SEEK_END)
        try:
            for item in items:
                content = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
                self._offsets.append(self._offsets[-1] + self._file.write(content))
            self._file.flush()
        except OSError as error:
            folder = tempfile.tempdir or "a temporary folder"  # it is unset if none could be written
            raise RunError(
                f"cannot keep the data in {folder}, after {self._offsets[-1] >> 20:,} MiB of it: "
                f"{error.strerror or first_line(error)}. Set TMPDIR to a folder on a disk with more room"
            ) from None
        return Spooled(self, np.arange(first, len(self._offsets) - 1))

    def joined(self, parts: Iterable["Spooled[Item]"]) -> "Spooled[Item]":
        """One or more of its own parts, end to end."""
        return Spooled(self, np.concatenate([part.numbers for part in parts]))

    def read(self, number: int) -> Item:
        start = self._file.seek(self._offsets[number])
        return pickle.loads(self._file.read(self._offsets[number + 1] - start))


@dataclass(frozen=True, eq=False)
class Spooled(Sequence[Item]):
    """Some of a spool's items. Each look-up gives a new copy."""

    spool: Spool[Item]
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Item]:
        return map(self.spool.read, self.numbers)

    def __getitem__(self, index: Any) -> Any:
        numbers = self.numbers[index]
        return Spooled(self.spool, numbers) if isinstance(index, slice) else self.spool.read(numbers)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()
