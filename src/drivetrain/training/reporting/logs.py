"""Reads JSON lines while a run appends to them."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic_core import from_json

LogLine = dict[str, Any]
Item = TypeVar("Item")
Summary = TypeVar("Summary", bound="LogSummary")

_PARSE_ERRORS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_WINDOWS = (2**20, 2**24)  # bytes at one end of a file; the second is for lines that the first cannot hold
_CACHED_SUMMARIES = 6
_summaries: dict[Path, "LogSummary"] = {}


class LogSummary(ABC):
    """A summary of bounded size, to which a subclass adds one line at a time."""

    def __init__(self) -> None:
        self._inode, self._offset, self._last = 0, 0, b""
        self._count, self._damaged, self._first_damaged = 0, 0, 0

    @abstractmethod
    def add(self, step: int, line: LogLine) -> None:
        """Takes one line into the summary."""

    def _continues_in(self, file: BinaryIO) -> bool:
        """Whether the file still starts with what has been read. A resumed run rewrites its logs."""
        file.seek(self._offset - len(self._last))
        return os.fstat(file.fileno()).st_ino == self._inode and file.read(len(self._last)) == self._last

    def _read(self, file: BinaryIO) -> None:
        """Adds the whole lines that are new, and counts the damaged ones."""
        self._inode = os.fstat(file.fileno()).st_ino
        file.seek(self._offset)
        for text in iter(partial(file.readline, _WINDOWS[-1]), b""):
            if not text.endswith(b"\n") and len(text) < _WINDOWS[-1]:  # it is still being written
                break
            self._offset, self._last, self._count = self._offset + len(text), text, self._count + 1
            try:
                line = _parsed(text)
                self.add(step_of(line), line)
            except _PARSE_ERRORS:
                self._damaged, self._first_damaged = self._damaged + 1, self._first_damaged or self._count


@contextmanager
def following(path: Path, kind: type[Summary], notes: list[str]) -> Iterator[Summary]:
    """Yields a log's summary. A process caches it, so a long run's next report reads only the lines added since."""
    # It is taken out while in use, so that neither another thread nor an interrupt can leave it half updated.
    known, log = _summaries.pop(path, None), kind()
    with _noting_errors(path, notes), path.open("rb") as file:
        log = known if isinstance(known, kind) and known._continues_in(file) else log
        log._read(file)
    if log._damaged:
        notes.append(f"{path.name}: damaged lines are left out ({log._damaged:,}, first at line {log._first_damaged}).")
    yield log
    _summaries[path] = log
    for stale in list(_summaries)[:-_CACHED_SUMMARIES]:
        _summaries.pop(stale, None)


def from_end(path: Path, last: bool, read: Callable[[LogLine], Item], notes: list[str]) -> Iterator[Item]:
    """What `read` makes of the lines near the file's start, or backwards of those near its end."""
    lines: list[bytes] = []
    with _noting_errors(path, notes), path.open("rb") as file:
        for window in _WINDOWS:
            start = file.seek(max(file.seek(0, os.SEEK_END) - window, 0) if last else 0)
            whole = slice(1 if start else 0, -1)  # the window may cut the lines at its ends
            if lines := file.read(window).split(b"\n")[whole]:
                break
    for text in reversed(lines) if last else lines:
        try:
            item = read(_parsed(text))
        except _PARSE_ERRORS:
            notes.append(f"{path.name}: damaged lines are left out.")
        else:
            yield item


def step_of(line: LogLine) -> int:
    """A line's step. Raises `ValueError` unless it is one that a plot can show."""
    step = line["step"]
    if type(step) is not int or not 0 <= step < 2**53:
        raise ValueError(step)
    return step


def numbers(line: LogLine) -> dict[str, float]:
    """A line's numbers, without nulls, flags and texts, and without values whose sums would not be finite."""
    return {name: value for name, value in line.items() if type(value) in (float, int) and -1e290 < value < 1e290}


def _parsed(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError:  # the faster parser refuses lone surrogates
        return json.loads(text)


@contextmanager
def _noting_errors(path: Path, notes: list[str]) -> Iterator[None]:
    """Turns a failure to read a log into a note on the page. A missing log needs none."""
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        notes.append(f"{path.name} cannot be read: {error.strerror}.")
