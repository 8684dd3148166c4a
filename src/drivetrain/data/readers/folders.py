"""The files of a folder that are data of the split which is wanted. The log names the others."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from drivetrain.config.text import reading
from drivetrain.console import log, plural
from drivetrain.data.readers import splits
from drivetrain.data.readers.files import KINDS, kind_of
from drivetrain.errors import InputError
from drivetrain.remote.path import AnyPath, DataPath, relative_name

METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "dataset-metadata.json")
_NOTICES = ("readme", "license", "licence")
_RECORDS = (
    "config.json",
    "mirror.json",
    "manifest.json",
)  # of a run, its mirror, a checkpoint or a teacher's predictions
_FAILED_RUN = {"incidents.jsonl", "diagnosis.txt", "report.html"}  # all that one leaves if it ends before step 1


def data_files(
    path: AnyPath, other_kinds: tuple[str, ...] = (), split: str = "train", subset: str | None = None
) -> list[AnyPath]:
    """The file itself, or a split's files in and below a folder, in the order of their names."""
    if not path.is_dir():
        return [path]
    kinds, files = [*KINDS, *other_kinds], all_files(path)
    files = [file for file in files if file.stem.lower() not in _NOTICES and file.name not in METADATA]
    if not (readable := [file for file in files if kind_of(file) in kinds]):
        found = f", only {_listing(path, files)}" if files else ""
        raise InputError(f"{path} holds no data files ({', '.join(kinds)}){found}")
    if others := sorted(set(files) - set(readable)):
        log.warning(f"{path}: not reading {plural(len(others), 'file')} of another kind: {_listing(path, others)}")
    return of_split(path, readable, split, subset)


def of_split(folder: AnyPath, files: list[AnyPath], split: str, subset: str | None = None) -> list[AnyPath]:
    """Those of a folder's files that make up a split."""
    by_name = {relative_name(file, folder): file for file in files}
    inner, patterns = splits.card_patterns(folder, str(folder), subset, split)
    if patterns is None and not inner:
        kept = splits.local_split_files(list(by_name), split)
    else:
        kept = splits.select_files(list(by_name), inner, patterns, split)
    if not kept:
        found = _listing(folder, files)
        raise InputError(f"{folder} has no files for the split {split!r}, only {found}; name the files to read")
    if left := sorted(set(files) - {by_name[name] for name in kept}):
        log.info(f"{folder}: leaving out what is not in the split {split!r}: {_listing(folder, left)}")
    return [by_name[name] for name in kept]


def all_files(folder: AnyPath) -> list[AnyPath]:
    """The files in and below a folder, sorted. Links are followed. Hidden files and run folders are passed over."""
    with reading(folder):
        return sorted(_walk(folder, set()))


def _walk(folder: AnyPath, seen: set[AnyPath]) -> Iterator[AnyPath]:
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX", "__pycache__")))
    names = {entry.name for entry in entries}
    records = (_json(folder / name) for name in _RECORDS if name in names)
    if any("format_version" in record for record in records) or names & _FAILED_RUN == names != set():
        return
    state = _json(folder / "state.json") if "state.json" in names else {}
    if saved := state.get("_data_files"):  # `save_to_disk` wrote it, and `map` may add caches
        yield from (folder / Path(each["filename"]).name for each in saved)
        return
    for entry in sorted(entries, key=lambda entry: entry.is_symlink()):  # a folder's own name goes before a link to it
        if entry.is_dir():
            yield from _walk(entry, seen)
        elif entry.is_file() or entry.is_symlink():  # reading a broken link says so
            yield entry


def _json(path: DataPath) -> dict[str, Any]:
    """A file's content if that is a small JSON object, and otherwise an empty one."""
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size < 2**27 else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _listing(folder: DataPath, files: Iterable[DataPath]) -> str:
    return f"{', '.join(relative_name(file, folder) for file in files):.500}"
