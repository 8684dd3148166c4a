"""Reads JSONL, JSON, CSV, Parquet and Arrow files as rows, each with its place in the file. Values are never edited."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, get_args

from drivetrain.config import limits
from drivetrain.config.rows import Column, InMemoryRows
from drivetrain.config.text import NOT_UTF8, reading
from drivetrain.data.chat.messages import cell_messages
from drivetrain.data.readers.delimited import Header, delimited_rows
from drivetrain.data.readers.in_memory import in_memory_rows
from drivetrain.data.readers.json_values import json_lines, json_values
from drivetrain.data.readers.parquet import table_rows
from drivetrain.errors import InputError, blame
from drivetrain.remote.path import DataPath, RemotePath
from drivetrain.remote.urls import is_url

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]

KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")

_PART = 2**20  # characters
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}

opened: ContextVar[Callable[[BinaryIO], None]] = ContextVar("opened", default=lambda file: None)
"""A hook that is given each file that is opened for reading, so that a progress bar can follow its position."""


class FileRow(Row):
    """A row under its plain column names, which remembers the file's own, and what has been taken from it."""

    def __init__(self, columns: Row, written: Row, folder: DataPath = Path()) -> None:
        """`folder` is where the paths of its images count from."""
        super().__init__(columns)
        self.written, self.folder, self.read = written, folder, set[str]()
        self.unread_keys: set[str] = set()
        """The keys of its messages that nothing reads."""

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    @property
    def repeats_header(self) -> bool:
        """Whether it is the header again, as in CSV files that were joined."""
        return isinstance(self.written, Header)


@dataclass(frozen=True)
class ReadOptions:
    """The settings that decide how a data file is read."""

    encoding: str | None = None  # that of `data.encoding`; None for a command without that setting, which reads UTF-8
    columns: tuple[str, ...] = ()  # the user's own, by which a header is told from a title


PLAIN = ReadOptions()


def data_path(name: str) -> DataPath:
    """A local name or a URL as a path that can be looked for, though it need not exist."""
    if not is_url(name):
        return local_path(name)
    path = RemotePath.of(name)
    return local_path(path.url.host + path.url.path or "/") if path.url.scheme == "file" else path


def local_path(name: str) -> Path:
    """A name as a path that can be looked for, though it need not exist."""
    try:
        (path := Path(name).expanduser()).exists()
    except OSError as error:
        raise InputError(f"cannot read {name:.300}: {error.strerror}") from None
    except RuntimeError:
        raise InputError(f"{name:.300} is in the home of an unknown user; your own is ~/") from None
    return path


def is_data_file(path: DataPath) -> bool:
    return kind_of(path) in KINDS


def kind_of(path: DataPath) -> str:
    """A file's ending, apart from that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def open_bytes(path: DataPath) -> BinaryIO:
    """Opens a file, and decompresses it as it is read."""
    import pyarrow

    file = path.open("rb")
    opened.get()(file)
    codec = _CODECS.get(path.suffix.lower())
    return pyarrow.input_stream(file, compression=codec) if codec else file


def read_rows(path: DataPath | InMemoryRows, options: ReadOptions = PLAIN) -> Iterator[tuple[str, FileRow]]:
    """The rows of a file, or those from Python, each with its place.

    Column names lose their case and surrounding spaces, and blank rows are passed over.
    """
    if isinstance(path, DataPath) and not is_data_file(path) and path.exists():
        raise InputError(f"{path}: cannot read this kind of file; the known kinds are {', '.join(KINDS)}")
    with reading(path):
        for place, row in _file_rows(path, options) if isinstance(path, DataPath) else in_memory_rows(path):
            limits.check_depth(row, f"{place}: the row")
            if not isinstance(row, dict):
                raise InputError(f"{place}: expected an object with named fields, found {row!r:.60}")
            if len(row) > limits.MAX_COLUMNS:
                raise InputError(f"{place}: a row may have at most {limits.MAX_COLUMNS:,} columns")
            named = {column_name(name): value for name, value in row.items()}
            if len(named) < len(row):
                raise InputError(f"{place}: some of the columns {', '.join(row):.300} have the same name")
            if any(value is not None for value in row.values()):
                yield place, FileRow(named, row, path.parent if isinstance(path, DataPath) else Path())


def read_lines(path: DataPath, encoding: str | None = None) -> Iterator[str]:
    """`plain_lines` of a file."""
    with reading(path):
        yield from plain_lines(path.open("rb"), path, encoding)


def plain_lines(stream: BinaryIO, name: object, encoding: str | None = None) -> Iterator[str]:
    """The lines of plain text, stripped.

    Where LF ends lines, a stray CR is a space, so that they count as `wc` counts.
    """
    pieces, head, size = decoded_lines(stream, name, encoding), list[str](), 0
    for piece in islice(pieces, 1000):
        head.append(piece)
        if piece.endswith("\n") or (size := size + len(piece)) > limits.MAX_RECORD:
            break
    ending, line = "\n" if head and head[-1].endswith("\n") else "\r", io.StringIO()
    number = 1
    for piece in chain(head, pieces):
        text = piece.lstrip("\ufeff").strip()  # files joined with `cat` keep their marks
        if line.tell() + len(text) > limits.MAX_RECORD:
            raise _long_line(name, number)
        if not piece.endswith(ending):
            line.write(f"{text} ")
            continue
        if line.tell():
            text, line = (line.getvalue() + text).strip(), io.StringIO()
        yield text
        number += 1
    if line.tell():
        yield line.getvalue().strip()


def column_name(name: str) -> str:
    return name.strip().lower()


def decoded_lines(stream: BinaryIO, name: object, encoding: str | None, in_parts: bool = False) -> Iterator[str]:
    """The lines of a stream, with their ends.

    Only CR and LF end a line: U+2028 and its kin are text. A long one may come `in_parts`.
    """
    number, most, held = 1, _PART if in_parts else limits.MAX_RECORD + 1, ""
    codec = "utf-8-sig" if codecs.lookup(encoding or "utf-8").name == "utf-8" else encoding
    with io.TextIOWrapper(stream, encoding=codec, errors="surrogateescape", newline="") as file:
        try:
            while line := held + (part := file.readline(most)):
                if "\0" in line or (not line.isascii() and _UNDECODABLE.search(line)):
                    raise UnicodeError
                if len(part) == most and not in_parts:
                    raise _long_line(name, number)
                held = "\r" if len(part) == most and part.endswith("\r") else ""  # a CRLF stays in one part
                yield line[:-1] if held else line
                number += not held and line.endswith(("\n", "\r"))
        except UnicodeError:
            if codec != "utf-8-sig":
                raise InputError(f"{name}:{number}: this is not {encoding} text, as data.encoding says it is") from None
            advice = ", or set data.encoding, as to utf-16 or cp1252" if encoding else ""
            raise InputError(f"{name}:{number}: this {NOT_UTF8}{advice}") from None


def _long_line(name: object, number: int) -> InputError:
    return InputError(f"{name}:{number}: a line may have at most {limits.MAX_RECORD:,} characters")


def _file_rows(path: DataPath, options: ReadOptions) -> Rows:
    """The records of a file, by the reader for its kind. One that does not exist fails as it is opened."""

    def lines(in_parts: bool = False) -> Iterator[str]:
        return decoded_lines(open_bytes(path), path, options.encoding, in_parts)

    match kind := kind_of(path):
        case ".parquet" | ".arrow":
            yield from table_rows(open_bytes(path), path, is_stream=kind == ".arrow")
        case ".json":
            yield from json_values(lines(in_parts=True), path)
        case ".csv" | ".tsv":
            known = {*get_args(Column), "response", "answer", "context", *map(column_name, options.columns)}
            for place, row in delimited_rows(lines, path, kind == ".tsv", known):
                with blame(place):
                    row.update({name: cell_messages(cell) for name, cell in row.items()})
                yield place, row
        case _:
            yield from json_lines(lines(), path)
