"""Converts rows to examples, and accounts for every row: used, cut, or dropped with its reason."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from drivetrain.console import log, plural
from drivetrain.data.example import Example
from drivetrain.data.readers.files import FileRow, column_name
from drivetrain.data.readers.row_formats import Dropped
from drivetrain.errors import InputError

Convert = Callable[[FileRow, set[str]], Example]
"""A function from a row to its example. It adds to the set what the user should know about that row."""
Records = Iterable[tuple[str, FileRow]]
"""Rows, each after its place."""

CUT = "cut to data.max_length"


def is_cut(remark: str) -> bool:
    return remark.startswith(CUT)


@dataclass
class RowAccount:
    """What has become of some rows of a source."""

    used: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    remarked: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)  # a place for each reason and remark
    columns: set[str] = field(default_factory=set)  # as the files name them
    filled: set[str] = field(default_factory=set)  # the columns with a value in a row that is used
    read: set[str] = field(default_factory=set)
    unread_keys: set[str] = field(default_factory=set)  # of messages

    def examples(self, records: Records, convert: Convert) -> Iterator[Example]:
        """The rows' examples. An error names its row's place."""
        for place, row in records:
            remarks: set[str] = set()
            self.columns.update(map(column_name, row.written))
            try:
                if row.repeats_header:
                    raise Dropped("it repeats the header")
                example = replace(convert(row, remarks), origin=place)
            except Dropped as reason:
                self.dropped[str(reason)] += 1
                self.first.setdefault(str(reason), place)
                continue
            except InputError as error:
                raise InputError(f"{place}: {error}") from error.__cause__
            self.filled.update(name for name, value in row.items() if value is not None)
            self.read |= row.read
            self.unread_keys |= row.unread_keys
            for remark in sorted(remarks):
                self.remarked[remark] += 1
                self.first.setdefault(remark, place)
            self.used += 1
            yield example

    def add(self, later: "RowAccount") -> None:
        """Adds the account of the rows that follow."""
        self.used += later.used
        self.first = later.first | self.first
        for name in ("dropped", "remarked", "columns", "filled", "read", "unread_keys"):
            getattr(self, name).update(getattr(later, name))

    def as_json(self) -> dict[str, Any]:
        return {name: sorted(value) if isinstance(value, set) else value for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RowAccount":
        return cls(**{name: type(empty)(content[name]) for name, empty in vars(cls()).items()})

    def report(self, name: str) -> None:
        """Logs the account of a whole source, and refuses one that has no example."""
        remarked, first = self.remarked.copy(), self.first
        how = next(filter(is_cut, remarked), CUT)
        lost, cut = self.dropped.total(), remarked.pop(how, 0)
        reasons = [f"{count:,} dropped: {reason}, first at {first[reason]}" for reason, count in self.dropped.items()]
        if not self.used:
            raise InputError(f"{name} has no targets to train on: {'; '.join(reasons) or 'it has no rows'}")
        if cut:
            reasons.insert(0, f"{cut:,} {how}, first at {first[how]}")
        for what, names in (("columns", self.filled - self.read), ("keys of messages", self.unread_keys)):
            if names:
                reasons.append(f"{what} that nothing reads: {', '.join(sorted(names)):.300}")
        counts = f"{plural(self.used + lost, 'row')} read, {self.used:,} used, {cut:,} cut, {lost:,} dropped"
        log.info("\n  ".join([f"{name}: {counts}", *reasons]))
        for remark, count in remarked.items():
            log.warning(f"{plural(count, 'row')} {remark}, first at {first[remark]}")
