"""The documents in text files and in rows. A long one comes in chunks, so that it need not fit in memory."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from drivetrain.config import limits
from drivetrain.config.corpus import Documents
from drivetrain.config.rows import InMemoryRows
from drivetrain.config.text import reading
from drivetrain.data.readers import files
from drivetrain.data.readers.delimited import HEADER_ADVICE
from drivetrain.data.readers.row_formats import ONLY_SFT
from drivetrain.errors import InputError
from drivetrain.remote.path import DataPath

TEXT_KINDS = (".txt", ".text", ".md")
"""The endings of the text files that are read from a folder. A file that is named is text whatever it is called."""
PIECE = 2**16  # characters
_SEAM = re.compile(r"(?<=[^\W\d_])(?=[ 。])")  # no usual tokenizer joins a word to these
_LINE_END = re.compile(r"\r\n?")


class DocumentChunk(NamedTuple):
    """A stretch of a document, and whether it is that document's first and last."""

    text: str
    first: bool
    last: bool


def read_chunks(
    path: DataPath | InMemoryRows, column: str, documents: Documents, encoding: str | None = None
) -> Iterator[DocumentChunk]:
    """The documents of a file or of rows, in chunks. One that is only white space comes as one empty chunk."""
    if isinstance(path, InMemoryRows) or files.is_data_file(path):
        found = _rows(path, column, encoding)
    elif files.is_data_file(path.with_suffix("")):
        raise InputError(f"{path} would be read as plain text; rename it to end in its kind, and perhaps .gz or .zst")
    else:
        found = _texts(path, documents, encoding)
    with reading(path):
        for lines in found:
            yield from _cut(lines, path)


def _rows(path: DataPath | InMemoryRows, column: str, encoding: str | None) -> Iterator[Iterator[str]]:
    """Each row's text, as a document of one line."""
    for place, row in files.read_rows(path, files.ReadOptions(encoding, (column,))):
        if row.repeats_header:
            continue
        if files.column_name(column) not in row:
            if "input_ids" in row:
                raise InputError(f"{place}: {ONLY_SFT}; give text in the column {column!r}, or a .bin/.idx corpus")
            is_csv = isinstance(path, DataPath) and files.kind_of(path) in (".csv", ".tsv")
            advice = f"name the one with text, and mind that {HEADER_ADVICE}" if is_csv else "name the one with text"
            raise InputError(f"{place}: there is no column {column!r}, only {', '.join(row):.200}; {advice}")
        if not isinstance(text := row[files.column_name(column)], str | None):
            raise InputError(f"{place}: {column} should be text, not {text!r:.60}")
        try:
            (text or "").encode()
        except UnicodeEncodeError:
            raise InputError(f"{place}: {column} has half of a surrogate pair, which is not a character") from None
        yield iter([text or ""])


def _texts(path: DataPath, documents: Documents, encoding: str | None) -> Iterator[Iterator[str]]:
    """Each document of a text file, as its lines."""
    decoded = files.decoded_lines(files.open_bytes(path), path, encoding, documents == "file")
    lines = (_LINE_END.sub("\n", line) for line in decoded)
    if documents == "file":
        yield lines
    elif documents == "line":
        yield from (iter([line.removesuffix("\n")]) for line in lines if line.strip())
    else:
        yield from (_without_last_end(run) for blank, run in groupby(lines, str.isspace) if not blank)


def _without_last_end(lines: Iterator[str]) -> Iterator[str]:
    """A paragraph's lines, without the line break that ends the last."""
    previous = ""
    for line in lines:
        yield previous
        previous = line
    yield previous.removesuffix("\n")


def _cut(lines: Iterator[str], path: object) -> Iterator[DocumentChunk]:
    """One document in chunks, cut only where tokenising them apart changes no id."""
    held: list[str] = []
    size, first, enough = 0, True, 2 * PIECE
    for line in lines:
        held.append(line)
        if (size := size + len(line)) > enough:
            text, start = "".join(held), 0
            while seam := _SEAM.search(text, start + PIECE):
                yield DocumentChunk(text[start : seam.start()], first, False)
                start, first = seam.start(), False
            held, size = [text[start:]], len(text) - start
            if size > limits.MAX_RECORD:
                raise InputError(
                    f"{path} has over {limits.MAX_RECORD:,} characters without a space after a word, which is the "
                    'limit; perhaps its documents should be "line"'
                )
            enough = min(2 * max(size, PIECE), limits.MAX_RECORD)
    text = "".join(held)
    yield DocumentChunk(text if text.strip() or not first else "", first, True)
