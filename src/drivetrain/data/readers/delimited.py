"""The rows of CSV and TSV text. Every cell is text."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from typing import Any

from drivetrain.config import limits
from drivetrain.data.notices import warn
from drivetrain.errors import InputError

HEADER_ADVICE = "a CSV file needs a header row that names its columns"
_TITLE_LINES, _TITLE_SIZE = 20, 2**14  # the most that are looked at for a header, and the characters in each
_DECLARED = re.compile(r'"?sep=([,;\t|])"?[,;\t]*[\r\n]*', re.IGNORECASE)  # Excel's way to name the separator


class Header(dict[str, str]):
    """A row that repeats the header."""


def delimited_rows(
    read: Callable[[], Iterator[str]], name: object, tabs: bool, known: set[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows of a table, each with its place.

    `read` gives the lines, each time from the start. The header shows the separator, and any space in it. The header is
    the first line of only `known` columns, or else the first with one, or else the first of all.
    """
    csv.field_size_limit(limits.MAX_RECORD)
    numbered = enumerate(read())
    filled = (each for each in numbered if each[1].strip())
    start, first = next(filled, (0, ""))
    if declared := _DECLARED.fullmatch(first):
        start, first = next(filled, (start + 1, ""))
    if len(first) > limits.MAX_HEADER:
        raise _long_header(name)
    title = set[str]()
    if not all(_known_cells(first, known)):
        top = [(start, first), *takewhile(lambda each: len(each[1]) <= _TITLE_SIZE, islice(numbered, _TITLE_LINES))]
        only_known = (each for each in top if len(cells := _known_cells(each[1], known)) > 1 and all(cells))
        some_known = (each for each in top if any(_known_cells(each[1], known)))
        start, first = next(chain(only_known, some_known), top[0])
        title = {line.strip() for number, line in top if number < start}
    separator = declared[1] if declared else max("\t,;" if tabs else ",;\t", key=first.count)
    dialect = {"delimiter": separator, "skipinitialspace": f"{separator} " in first}

    def lines() -> Iterator[str]:
        blanked = ("\n" if number < start else line for number, line in enumerate(read()))
        return _without_titles(blanked, title, first.strip()) if title else blanked

    if separator == "\t" and (place := _unescaped_quote(lines(), name, dialect)):
        warn(f"{place}: text follows a closing quote, so all quotes in this file are read as part of the text")
        dialect["quoting"] = csv.QUOTE_NONE
    return _named(_records(lines(), name, dialect))


def _known_cells(line: str, known: set[str]) -> list[bool]:
    """For each cell of a line, whether it is the name of a known column."""
    cells = (cell.strip().strip('"').strip().lower() for cell in re.split("[,;\t|]", line))
    return [cell in known for cell in cells if cell]


def _without_titles(lines: Iterator[str], title: set[str], header: str) -> Iterator[str]:
    """Blanks the title where it stands above the header again, as in files that were joined."""
    held: list[str] = []
    for line in lines:
        if (text := line.lstrip("\ufeff").strip()) in title and len(held) < _TITLE_LINES:
            held.append(line)
            continue
        yield from ["\n"] * len(held) if text == header else held
        yield line
        held = []
    yield from held


def _unescaped_quote(lines: Iterator[str], name: object, dialect: dict[str, Any]) -> str | None:
    """Where a TSV file shows that its quotes are only text, if it does.

    Spreadsheets quote its cells, and most scripts do not.
    """
    try:
        for _ in _records(lines, name, dialect):
            pass
    except _BadQuotes as error:
        return error.place if "expected after" in str(error) else None
    except InputError:  # it is reported if that much of the file is wanted
        pass
    return None


class _BadQuotes(InputError):
    """A quoting error, with its place."""

    place = ""


def _records(lines: Iterator[str], name: object, dialect: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """The records that are not blank, each with its place."""
    place, size, tabs = f"{name}:1", 0, list[int]()  # the last is for each line of a record

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > limits.MAX_RECORD:
                raise InputError(f"{place}: a row may have at most {limits.MAX_RECORD:,} characters; check its quotes")
            if line.count(dialect["delimiter"]) >= limits.MAX_COLUMNS and '"' not in line and size == len(line):
                raise _many_cells(place)  # before they are built
            tabs.append(line.count("\t"))
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            if len(cells) > limits.MAX_COLUMNS:
                raise _many_cells(place)
            if dialect["delimiter"] == "\t" and len(tabs) > 1 and set(tabs) == {len(cells) - 1} != {0}:
                raise InputError(
                    f"{place}: a quote here closes only on line {reader.line_num}, so these lines may be one row or "
                    f"{len(tabs)}; save the file from a spreadsheet or as JSONL, which makes that clear"
                )
            tabs.clear()
            if any(map(str.strip, cells)):
                yield place, cells
            place, size = f"{name}:{reader.line_num + 1}", 0
    except csv.Error as error:
        problem = _BadQuotes(f"{place}: not valid CSV ({error}); check this row's quotes")
        problem.place = place
        raise problem from None


def _named(records: Iterator[tuple[str, list[str]]]) -> Iterator[tuple[str, dict[str, str]]]:
    """The records after the first, under the names in that header."""
    place, header = next(records, ("", list[str]()))
    if sum(map(len, header)) > limits.MAX_HEADER:
        raise _long_header(place)
    names = [name for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise InputError(f"{place}: some of the columns {', '.join(header):.300} have the same name; {HEADER_ADVICE}")
    plain = sorted(name.strip().lower() for name in header)
    for place, cells in records:
        again = [cells[0].lstrip("\ufeff").strip('"'), *cells[1:]]
        if sorted(cell.strip().lower() for cell in again) == plain:  # the next file's columns may be in another order
            header = again
            yield place, Header({name: name for name in header if name.strip()})
            continue
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise InputError(
                f"{place}: {len(cells)} cells under a header of {len(header)} ({', '.join(header):.200}); "
                f"{HEADER_ADVICE}, and a cell with a separator in it needs quotes"
            )
        yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def _long_header(place: object) -> InputError:
    return InputError(f"{place}: the header may have at most {limits.MAX_HEADER:,} characters")


def _many_cells(place: str) -> InputError:
    return InputError(f"{place}: a row may have at most {limits.MAX_COLUMNS:,} cells")
