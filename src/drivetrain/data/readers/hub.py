"""Downloads from the Hugging Face hub. Only named files are fetched, and none of them is ever run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from drivetrain.console import console, log
from drivetrain.data.readers import splits
from drivetrain.data.readers.files import KINDS, is_data_file
from drivetrain.data.readers.folders import METADATA, all_files
from drivetrain.errors import InputError, first_line

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_commits: ContextVar[dict[str, str] | None] = ContextVar("commits", default=None)


class _SlowDownloadBar(tqdm):
    """A progress bar that appears only on a terminal, and only when there is something to wait for."""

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
    with _reported(repo, kind, revision if kind == "dataset" else None):
        options: dict[str, Any] = {"repo_type": kind, "revision": revision, "allow_patterns": patterns}
        return Path(huggingface_hub.snapshot_download(repo, tqdm_class=_SlowDownloadBar, **options))


@contextmanager
def _reported(repo: str, kind: str, revision: str | None = None) -> Iterator[None]:
    """Turns any failure to fetch from the hub into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # its failures span several HTTP libraries, with no common base
        if any(isinstance(each, GatedRepoError) for each in (error, error.__cause__)):
            page = f"https://huggingface.co/datasets/{repo}" if kind == "dataset" else f"https://huggingface.co/{repo}"
            advice = f"accept its licence at {page}, and log in with `hf auth login` or set HF_TOKEN"
            raise InputError(f"{repo} is gated: {advice}") from error
        message = f"{repo} is not a local path, and no {kind} of that name could be fetched from the hub"
        message += f" at the revision {revision}" if revision else ""
        raise InputError(f"{message} ({first_line(error)})") from error


@contextmanager
def pinned(recorded: object) -> Iterator[dict[str, str]]:
    """Within this, each dataset stays at one commit: the recorded one, or else the first that it is found at.

    It yields the commits by `REPO` or `REPO@REVISION`, as a later start takes them.
    """
    commits = dict(recorded) if isinstance(recorded, dict) else {}
    previous = _commits.set(commits)
    try:
        yield commits
    finally:
        _commits.reset(previous)


def dataset_files(repo: str, subset: str | None, split: str, revision: str | None = None) -> list[Path]:
    """A split's files, all from one commit: those that the dataset's card lists, or else those named after it."""
    commits, name = _commits.get(), f"{repo}@{revision}" if revision else repo
    card = download(repo, ["README.md", ".gitattributes"], "dataset", (commits or {}).get(name, revision))
    commit = card.name
    if commits is not None and name not in commits:
        commits[name] = commit
        log.info(f"{name}: reading the commit {commit}")
    inner, patterns = splits.card_patterns(card, repo, subset, split)
    start = f"{inner}/" if inner else ""
    # The hub's `*` also crosses folders, so these fetch the split's files, and at worst some others.
    named = [f"{start}*{_any_case(word)}*" for word in splits.SPLIT_WORDS.get(split, (split,))]
    tries = [[pattern.replace("**/", "*") for pattern in patterns]] if patterns else [named, [f"{start}*"]]
    for wanted in tries[: 2 if split == "train" else 1]:
        kinds = [f"{pattern}{kind}*" for pattern in wanted if pattern.endswith("*") for kind in KINDS]
        whole = [pattern for pattern in wanted if not pattern.endswith("*")]
        folder = download(repo, kinds + whole, "dataset", commit)
        files = filter(is_data_file, all_files(folder) if folder.is_dir() else ())
        names = [file.relative_to(folder).as_posix() for file in files if file.name not in METADATA]
        if wanted is named and split == "train" and not any("train" in splits.named_splits([name]) for name in names):
            continue  # it then has the files that no name gives away
        if chosen := splits.select_files(names, inner, patterns, split):
            return [folder / name for name in chosen]
    raise InputError(f"the dataset {repo} has no JSON, CSV or Parquet files for the split {split!r}")


def _any_case(word: str) -> str:
    """A glob pattern for a word in any case."""
    return "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in word)
