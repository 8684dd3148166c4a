"""Downloads from the Hugging Face hub. Only named files are fetched, and none of them is ever run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from drivetrain.console import console
from drivetrain.data.files import is_data_file
from drivetrain.errors import InputError, first_line

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


class _SlowDownloadBar(tqdm):
    """Appears only on a terminal, and only when there is something to wait for."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"delay": 2, "leave": False, "disable": not console.is_terminal})


def could_be_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not is_data_file(Path(name))


def model_commit(repo: str, revision: str | None) -> str:
    """The commit that serves the model's config. A branch can move, so the other files are fetched from this commit."""
    fetch = partial(huggingface_hub.hf_hub_download, repo, revision=revision, tqdm_class=_SlowDownloadBar)
    with _reported(repo, "model"):
        try:
            config = fetch("config.json")
        except EntryNotFoundError:
            try:
                config = fetch("adapter_config.json")
            except RemoteEntryNotFoundError:
                raise InputError(f"{repo} has no config.json, so it is not a Hugging Face model") from None
    return Path(config).parent.name


def download(repo: str, patterns: list[str], kind: str = "model", revision: str | None = None) -> Path:
    """The cached folder, named after its commit, that holds the repository's files that match the patterns."""
    with _reported(repo, kind):
        return Path(
            huggingface_hub.snapshot_download(
                repo, repo_type=kind, revision=revision, allow_patterns=patterns, tqdm_class=_SlowDownloadBar
            )
        )


@contextmanager
def _reported(repo: str, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # its failures span several HTTP libraries, with no common base
        raise InputError(
            f"{repo} is not a local path, and no {kind} of that name could be fetched from the hub "
            f"({first_line(error)})"
        ) from error


def dataset_files(repo: str, subset: str | None, split: str) -> list[Path]:
    """A split's files: those that the dataset's card lists, or else those named after the split."""
    card = download(repo, ["README.md", ".gitattributes"], "dataset") / "README.md"
    try:
        subsets = huggingface_hub.metadata_load(card) or {} if card.exists() else {}
    except Exception as error:
        raise InputError(f"the card of the dataset {repo} cannot be read: {first_line(error)}") from error
    if subsets.get("configs"):
        patterns = _listed_patterns(repo, subsets["configs"], subset, split)
    else:
        patterns = _named_patterns(subset, split)

    files = _fetch(repo, patterns)
    if not files and split == "train" and not subsets.get("configs"):
        # With no split in any name, the whole dataset is for training.
        files = _fetch(repo, [f"{subset}/*" if subset else "*"])
        others = [*_named_patterns(None, "validation"), *_named_patterns(None, "test")]
        files = [file for file in files if not any(fnmatch(file.name, pattern) for pattern in others)]
    if not files:
        raise InputError(f"the dataset {repo} has no JSON, CSV or Parquet files for the split {split!r}")
    return files


def _fetch(repo: str, patterns: list[str]) -> list[Path]:
    endings = ("json", "jsonl", "ndjson", "csv", "tsv", "parquet")
    wanted = [
        p for pattern in patterns for p in ([f"{pattern}.{e}" for e in endings] if pattern[-1] == "*" else [pattern])
    ]
    folder = download(repo, wanted, "dataset")
    files = (file for file in folder.rglob("*") if is_data_file(file) and not file.name.startswith("dataset_info"))
    return sorted(file for file in files if any(fnmatch(file.relative_to(folder).as_posix(), p) for p in wanted))


def _listed_patterns(repo: str, configs: list[dict[str, Any]], subset: str | None, split: str) -> list[str]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
    name = subset or next(iter(defaults or (by_name if len(by_name) == 1 else ())), None)
    if name not in by_name:
        raise InputError(f"set data.hub_subset to one of the subsets of {repo}: {', '.join(by_name)}")
    listed = by_name[name].get("data_files")
    if not listed:
        return _named_patterns(by_name[name].get("data_dir"), split)
    splits: dict[str, list[str]] = {}
    for entry in _as_list(listed):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        splits.setdefault(str(entry["split"]), []).extend(_as_list(entry["path"]))
    if split not in splits:
        raise InputError(f"the dataset {repo} has no split {split!r}; it has {', '.join(splits)}")
    folder = by_name[name].get("data_dir") or ""
    return [Path(folder, pattern.replace("**/", "*")).as_posix() for pattern in splits[split]]


def _named_patterns(folder: str | None, split: str) -> list[str]:
    starts = [f"{folder}/{start}" if folder else start for start in ("", "*[/._-]")]
    words = _SPLIT_WORDS.get(split, (split,))
    return [f"{start}{word}{end}" for start in starts for word in words for end in ("[/._0-9-]*", ".*[a-z]")]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
