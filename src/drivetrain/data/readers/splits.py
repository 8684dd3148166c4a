"""Which of a dataset's files make up a split, by the rules of `datasets`. Files go by their relative paths."""

import posixpath
import re
from contextlib import nullcontext
from fnmatch import translate
from typing import Any

from drivetrain.config.base import as_list
from drivetrain.config.text import library_errors
from drivetrain.errors import InputError
from drivetrain.remote.path import DataPath, RemotePath

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_ENDING = re.compile(r"(-\d+-of-\d+)?\.\w+(\.(gz|zstd?|bz2))?$", re.IGNORECASE)
_GAP = "[-._ 0-9]"


def named_splits(names: list[str], other: str = "train") -> dict[str, list[str]]:
    """The files of each split that their names reveal.

    Shards like `data/NAME-00000-of-00001` decide, or else the folders' names, or else the files'. An `other` split than
    the usual three is looked for under its own name.
    """
    found: dict[str, list[str]] = {}
    for name in names:
        if shard := _SHARD.fullmatch(name):
            found.setdefault(shard[1], []).append(name)
    for form in ("(.*/)?([^/]*{gap})?({words})({gap}[^/]*)?/.*", "(.*/)?([^/]*{gap})?({words}){gap}[^/]*"):
        for split, words in () if found else ({other: (other,)} | SPLIT_WORDS).items():
            pattern = re.compile(form.format(gap=_GAP, words="|".join(map(re.escape, words))), re.IGNORECASE)
            if matches := list(filter(pattern.fullmatch, names)):
                found[split] = matches
    return found


def split_files(names: list[str], split: str) -> list[str]:
    """The files of one split.

    With no name that says `train`, that split has every file which is not named for another.
    """
    while found := named_splits(names, split):
        if split in found:
            return found[split]
        taken = {name for files in found.values() for name in files}
        names = [name for name in names if name not in taken]  # these may be named in another way
    return names if split == "train" else []


def local_split_files(names: list[str], split: str) -> list[str]:
    """`split_files` for a user's own folder, whose names were not chosen with `datasets` in mind."""
    trained, held_out = named_splits(names, split).get("train", []), _held_out_files(names)
    if split == "train":
        kept = names if _has_no_splits(names) else split_files(names, split)
        return [name for name in kept if name not in held_out]
    if (kept := split_files(names, split)) or split not in ("validation", "test"):
        return kept
    # The user has named the folder for this split.
    kept = [name for name in held_out if held_out[name] == split]
    return kept or [name for name in names if name not in trained] or names


def _has_no_splits(names: list[str]) -> bool:
    """Whether the only sign of splits, if any, is a name like `dog-training`."""
    named = named_splits(names, "train")
    trained = named.get("train", [])
    others = named_splits([name for name in names if name not in trained])
    return not others and named.keys() <= {"train"} and all(re.search("[-._ ]training", n.lower()) for n in trained)


def _held_out_files(names: list[str]) -> dict[str, str]:
    """Files whose path is another's but for a split's word, with that split.

    `datasets` misses such as `testset.jsonl` beside `trainset.jsonl`, and all splits in a folder named `training_data`.
    """
    stems, held_out = {name: _ENDING.sub("", name).lower() for name in names}, {}
    known = set(stems.values())
    for name, stem in stems.items():
        for split in ("validation", "test"):
            for word in re.finditer(f"(?<![a-z])({'|'.join(SPLIT_WORDS[split])})(?=(set|data)?(?![a-z]))", stem):
                before, after = stem[: word.start()], stem[word.end() :]
                others = [before + train + after for train in SPLIT_WORDS["train"]] + [before[:-1] + after]
                if known.intersection(others):
                    held_out[name] = split
    return held_out


def card_patterns(folder: DataPath, name: str, subset: str | None, split: str) -> tuple[str, list[str] | None]:
    """The folder of a subset's files, and the patterns that the dataset's card gives for the split, if it has any."""
    with library_errors(f"the card of the dataset {name} cannot be read"):  # its YAML can hold anything
        card = _card(folder / "README.md")
        by_name = {str(config.get("config_name", "default")): config for config in (card or {}).get("configs") or ()}
        return _listed(by_name, name, subset, split) if by_name else (subset or "", None)


def select_files(names: list[str], folder: str, patterns: list[str] | None, split: str) -> list[str]:
    """The files that match a card's patterns, or without those the split's files in a subset's folder."""
    if patterns is not None:
        return [name for name in names if any(_matches(name.split("/"), each.split("/")) for each in patterns)]
    start = f"{folder}/" if folder else ""
    inside = [name.removeprefix(start) for name in names if name.startswith(start)]
    return [start + name for name in split_files(inside, split)]


def _card(path: DataPath) -> dict[str, Any] | None:
    """The metadata of a dataset's card, if it has one."""
    import huggingface_hub

    if not path.is_file():
        return None
    with path.local_copy() if isinstance(path, RemotePath) else nullcontext(path) as file:
        return huggingface_hub.metadata_load(file)


def _listed(by_name: dict[str, Any], dataset: str, subset: str | None, split: str) -> tuple[str, list[str] | None]:
    """`card_patterns` for a card that lists subsets."""
    defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
    name = subset or next(iter(defaults or (by_name if len(by_name) == 1 else ())), None)
    if name not in by_name:
        raise InputError(f"set data.hub_subset to one of the subsets of {dataset}: {', '.join(by_name)}")
    folder, listed = (by_name[name].get("data_dir") or "").strip("/"), by_name[name].get("data_files")
    if not listed:
        return folder, None
    splits: dict[str, list[str]] = {}
    for entry in as_list(listed):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        splits.setdefault(str(entry["split"]), []).extend(as_list(entry["path"]))
    if split not in splits:
        raise InputError(f"the dataset {dataset} has no split {split!r}; it has {', '.join(splits)}")
    return folder, [posixpath.normpath(posixpath.join(folder, pattern)) for pattern in splits[split]]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether a path matches a pattern, in which `*` stays within a folder and `**` spans any number of them.."""
    if not (parts and pattern):
        return not (parts or pattern)
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return bool(re.match(translate(pattern[0]), parts[0])) and _matches(parts[1:], pattern[1:])
