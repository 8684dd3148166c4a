"""Reads monolingual and parallel text, in folders with a file for each language or in rows."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from drivetrain.console import plural
from drivetrain.data.mock import MOCK_ROWS, is_mock, mock_text
from drivetrain.data.readers.files import FileRow, ReadOptions, data_path, read_lines, read_rows
from drivetrain.data.readers.folders import data_files
from drivetrain.data.spool import Spool, Spooled
from drivetrain.errors import InputError, blame
from drivetrain.recipes.selfplay.translation.languages import Direction, Language, find_language, language
from drivetrain.remote.path import DataPath, relative_name

TRANSLATION_COLUMN = 'a translation column, as in {"translation": {"de": ..., "fr": ...}}'

_MERGED = ("merged.txt", "merge.txt")
_NESTED = ("monolingual", "dataset/monolingual")
_CODE = re.compile(r"[a-z]{2,3}([_-][a-z]{2,4})?", re.IGNORECASE)
_TEXT_ENDINGS = (".txt", ".dev", ".devtest")


class TextLine(NamedTuple):
    """A line of monolingual text, with its file and line number."""

    origin: str
    text: str


class ParallelRow(NamedTuple):
    """One sentence in several languages."""

    origin: str
    texts: dict[Language, str]

    def has(self, direction: Direction) -> bool:
        return direction.source in self.texts and direction.target in self.texts


def monolingual(
    folders: tuple[str, ...], wanted: list[Language], limit: int | None, encoding: str | None = None
) -> dict[Language, Spooled[TextLine]]:
    """Each language's lines, from folders with a file for each. With no languages wanted, all that there are."""
    spool, found = Spool[TextLine](), dict[Language, list[Spooled[TextLine]]]()
    for name in folders:
        if is_mock(name):
            for each in wanted or map(language, ("en", "de", "fr")):
                lines = (TextLine(f"mock:{n}", mock_text(12, str(each), n)) for n in range(1, 1 + (limit or MOCK_ROWS)))
                found.setdefault(each, []).append(spool.add(lines))
            continue
        folder = _existing(name)
        if not folder.is_dir():
            raise InputError(f"{folder} is a file; name the folder that has a text file for each language")
        folder = next((folder / part for part in _NESTED if (folder / part).is_dir()), folder)
        if not (files := _language_files(folder, wanted)):
            raise _no_languages(folder, wanted)
        for each, path in files.items():
            texts = enumerate(islice(read_lines(path, encoding), limit), 1)
            if not (kept := spool.add(TextLine(f"{path}:{number}", text) for number, text in texts if text)):
                raise InputError(f"{path} has no text")
            found.setdefault(each, []).append(kept)
    return {each: spool.joined(parts) for each, parts in found.items()}


def parallel(
    name: str, wanted: list[Language], limit: int | None, encoding: str | None = None, split: str = "train"
) -> Iterator[ParallelRow | tuple[str, FileRow]]:
    """The rows of a line-aligned folder or of data files.

    A row without a column of translations comes as it is, with its place.
    """
    path = _existing(name)
    if path.is_dir() and (files := _language_files(path, wanted)):
        yield from islice(_aligned(path, files, encoding), limit)
        return
    try:
        sources = data_files(path, split=split)
    except InputError:
        raise _no_languages(path, wanted) from None
    for place, row in islice(chain.from_iterable(read_rows(file, ReadOptions(encoding)) for file in sources), limit):
        texts = row.get("translation", next(iter(row.values())) if len(row) == 1 else None)
        if isinstance(texts, dict):
            with blame(place):
                yield ParallelRow(place, _by_language(texts, wanted))
        else:
            yield place, row


def references(
    names: tuple[str, ...], wanted: list[Language], limit: int | None, encoding: str | None = None
) -> list[ParallelRow]:
    """The parallel rows to evaluate on. Any other row is refused."""
    found = []
    for row in chain.from_iterable(parallel(name, wanted, limit, encoding, "validation") for name in names):
        if not isinstance(row, ParallelRow):
            raise InputError(f"{row[0]}: expected {TRANSLATION_COLUMN}")
        found.append(row)
    return found


def _existing(name: str) -> DataPath:
    if not (path := data_path(name)).exists():
        raise InputError(f"the data file or folder {path} does not exist")
    return path


def _language_files(folder: DataPath, wanted: list[Language]) -> dict[Language, DataPath]:
    """A folder's file for each language, named like `deu_Latn.txt`, `train.de` or `de/merged.txt`."""
    files: dict[Language, DataPath] = {}
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    stems = {entry.stem for entry in entries if find_language(entry.suffix[1:])}
    for entry in entries:
        path = next((entry / name for name in _MERGED if (entry / name).is_file()), entry)
        is_text = entry.suffix.lower() in _TEXT_ENDINGS
        code = (entry.stem if is_text else entry.name).rpartition(".")[2]
        if path.is_dir() or not (is_text or entry.suffix or entry.is_dir()) or _is_weights(path):
            continue
        sibling = entry.stem in stems and len(code) == 2 and code not in ("md", "gz", "xz", "sh", "py")
        looks_like_code = _CODE.fullmatch(code) and code.lower() not in ("dev", "val")
        if not wanted and looks_like_code and (is_text or sibling or entry.is_dir()):
            with blame(f"{entry} (translation.languages chooses among a folder's files)"):
                language(code)
        found = find_language(code)
        if found and (not wanted or found in wanted) and files.setdefault(found, path) != path:
            raise InputError(f"{files[found]} and {path} are both {found.name}; keep one set of texts in a folder")
    return files


def _is_weights(path: DataPath) -> bool:
    """Whether a `.pt` file is torch's rather than Portuguese: an archive or a pickle, which no text starts like."""
    if path.suffix.lower() == ".pt":
        with suppress(OSError), path.open("rb") as file:
            return file.read(4).startswith((b"PK\x03\x04", b"\x80"))
    return False


def _aligned(folder: DataPath, files: dict[Language, DataPath], encoding: str | None) -> Iterator[ParallelRow]:
    """The rows of files whose lines correspond. Blank lines at the end do not count."""
    counts = {
        each: max((at for at, text in enumerate(read_lines(path, encoding), 1) if text), default=0)
        for each, path in files.items()
    }
    if len(set(counts.values())) > 1:
        sizes = ", ".join(f"{relative_name(files[each], folder)} has {plural(n, 'line')}" for each, n in counts.items())
        raise InputError(f"the files in {folder} are not aligned: {sizes:.600}")
    for number, row in enumerate(zip(*(read_lines(path, encoding) for path in files.values()), strict=False), 1):
        if any(row):
            yield ParallelRow(f"{folder}:{number}", {each: text for each, text in zip(files, row, strict=True) if text})


def _by_language(texts: dict[str, object], wanted: list[Language]) -> dict[Language, str]:
    """A row's texts that are not blank, by language instead of by code."""
    found: dict[Language, str] = {}
    for code, text in texts.items():
        each = find_language(code) if wanted else language(code)
        if each and text is not None and (not wanted or each in wanted):
            if not isinstance(text, str):
                raise InputError(f"the translation under {code} must be text, not {text!r:.60}")
            if text.strip():
                found[each] = text.strip()
    return found


def _no_languages(folder: DataPath, wanted: list[Language]) -> InputError:
    what = f"any of {', '.join(map(str, wanted))}" if wanted else "a language"
    names = "deu_Latn.txt, train.de or de/merged.txt"
    return InputError(f"{folder} has no file named after {what}, such as {names}, and not compressed")
