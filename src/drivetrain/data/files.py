"""Reads JSONL, JSON, CSV and Parquet files as rows, each with its place in the file. Values are never edited."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from drivetrain.errors import InputError, first_line

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

MAX_RECORD = 64 * 2**20  # characters
_UNDECODABLE = re.compile("[\udc80-\udcff\x00]")
_SPACE = re.compile(r"\s*")
_JSON_ERRORS = (ValueError, RecursionError)
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}

opened: ContextVar[Callable[[BinaryIO], None]] = ContextVar("opened", default=lambda file: None)
"""It is given each file that is opened for reading, so that a progress bar can follow its position."""


class Record(Row):
    """A row under its plain column names, which remembers the file's own."""

    def __init__(self, columns: Row, written: Row) -> None:
        super().__init__(columns)
        self.written = written


def data_files(path: Path, other_kinds: tuple[str, ...] = ()) -> list[Path]:
    """The file itself, or the data files in and below a folder, in the order of their names."""
    kinds = [*_READERS, *other_kinds]
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
    files = sorted(file for file in visible if kind_of(file) in kinds and file.is_file())
    if not files:
        raise InputError(f"{path} holds no data files ({', '.join(kinds)})")
    return files


def is_data_file(path: Path) -> bool:
    return kind_of(path) in _READERS


def kind_of(path: Path) -> str:
    """Its ending, apart from that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def open_bytes(path: Path) -> BinaryIO:
    """The content, decompressed."""
    import pyarrow

    file = path.open("rb")
    opened.get()(file)
    codec = _CODECS.get(path.suffix.lower())
    return pyarrow.input_stream(file, compression=codec) if codec else file


def read_rows(path: Path) -> Iterator[tuple[str, Record]]:
    """Column names lose their case and surrounding spaces, and blank rows are passed over."""
    if path.exists() and not is_data_file(path):
        raise InputError(f"{path}: cannot read this kind of file; the known kinds are {', '.join(_READERS)}")
    try:
        for place, row in _READERS.get(kind_of(path), _json_lines)(path):
            if not isinstance(row, dict):
                raise InputError(f"{place}: expected an object with named fields, found {row!r:.60}")
            named = {column_name(name): value for name, value in row.items()}
            if len(named) < len(row):
                raise InputError(f"{place}: some of the columns {', '.join(row)} have the same name")
            if any(value is not None for value in row.values()):
                yield place, Record(named, row)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or first_line(error)}") from None


def read_lines(path: Path) -> Iterator[str]:
    try:
        yield from plain_lines(path.open("rb"), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or first_line(error)}") from None


def plain_lines(stream: BinaryIO, name: object) -> Iterator[str]:
    """Those of plain text, stripped. Where LF ends lines, a stray CR is a space, so that they count as `wc` counts."""
    pieces, line = decoded_lines(stream, name), list[str]()
    head = list(islice(pieces, 1000))
    ending = "\n" if any(piece.endswith("\n") for piece in head) else "\r"
    for piece in chain(head, pieces):
        line.append(piece.lstrip("\ufeff").strip())  # files joined with `cat` keep their marks
        if piece.endswith(ending):
            yield " ".join(line).strip()
            line = []
    if line:
        yield " ".join(line).strip()


def column_name(name: str) -> str:
    return name.strip().lower()


def decoded_lines(stream: BinaryIO, name: object, in_parts: bool = False) -> Iterator[str]:
    """Only CR and LF end a line: U+2028 and its kin are text. One that is too long may come `in_parts`."""
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if _UNDECODABLE.search(line):
                raise InputError(f"{name}:{number}: this is not UTF-8 text, or has a NUL byte; save the file as UTF-8")
            if len(line) > MAX_RECORD and not in_parts:
                raise InputError(f"{name}:{number}: a line may have at most {MAX_RECORD:,} characters")
            yield line


def _lines(path: Path) -> Iterator[str]:
    yield from decoded_lines(open_bytes(path), path)


def _json_lines(path: Path) -> Rows:
    for number, line in enumerate(_lines(path), 1):
        if text := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their marks
            try:
                yield f"{path}:{number}", json.loads(text)
            except _JSON_ERRORS as error:
                hint = "; a JSON array belongs in a .json file" if text.startswith("[") else ""
                raise InputError(f"{path}:{number}: {_json_problem(error)}{hint}") from None


def _json(path: Path) -> Rows:
    """An array of objects, or objects one after another. They are decoded one by one, to know each one's line."""
    if _starts_as_json_lines(path):  # those can be streamed
        yield from _json_lines(path)
        return
    text = "".join(_lines(path))
    decoder, line, counted = json.JSONDecoder(), 1, 0

    def skip_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    at = skip_space(0)
    in_array = text.startswith("[", at)
    at = skip_space(at + in_array)
    try:
        while not text.startswith("]", at) if in_array else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            row, at = decoder.raw_decode(text, at)
            yield f"{path}:{line}", row
            at = skip_space(at)
            if in_array and not text.startswith("]", at):
                if not text.startswith(",", at):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
                if text.startswith("]", at := skip_space(at + 1)):
                    raise json.JSONDecodeError("Expecting value", text, at)
        if in_array and skip_space(at + 1) < len(text):
            raise json.JSONDecodeError("Extra data", text, skip_space(at + 1))
    except _JSON_ERRORS as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', line)}: {_json_problem(error)}") from None


def _starts_as_json_lines(path: Path) -> bool:
    try:
        return [type(json.loads(line)) for line in islice(filter(str.strip, _lines(path)), 100)].count(dict) == 100
    except _JSON_ERRORS:
        return False


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 10, 0) : error.pos + 10]
        return f"not valid JSON at column {error.colno}, near {near!r} ({error.msg})"
    return "the JSON is nested too deeply" if isinstance(error, RecursionError) else first_line(error)


def _csv(path: Path) -> Rows:
    """Every cell is text. The header shows what the separator is, and whether a space is part of it."""
    csv.field_size_limit(MAX_RECORD)
    first = next((line for line in _lines(path) if line.strip()), "")
    separator = max("\t,;" if kind_of(path) == ".tsv" else ",;\t", key=first.count)
    reader = csv.reader(_lines(path), delimiter=separator, skipinitialspace=f"{separator} " in first, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}:{line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = cells
                if len({name for name in header if name.strip()}) < sum(1 for name in header if name.strip()):
                    raise InputError(f"{place}: some of the columns {', '.join(header)} have the same name")
            elif any(cells[len(header) :]) or any(header[len(cells) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells under a header of {len(header)} ({', '.join(header):.200}); "
                    "the header must be the first row, and a cell with a separator in it needs quotes"
                )
            else:
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV ({error}); check this row's quotes") from None


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", {name: _without_null_fields(value) for name, value in row.items()}
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def _without_null_fields(value: Any) -> Any:
    """Parquet gives each struct every field that any row has. Those that a row never had are null."""
    if isinstance(value, dict):
        return {name: _without_null_fields(item) for name, item in value.items() if item is not None}
    return [_without_null_fields(item) for item in value] if isinstance(value, list) else value


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
