"""What an export may say of the files, models and functions that it was made from: no path, address or secret."""

import getpass
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import constants

from drivetrain.config.rows import IN_MEMORY
from drivetrain.data.readers import hub
from drivetrain.storage import read_json, write_json

HIDDEN = "(not shown)"

RepoKind = Literal["model", "dataset"]

_WORD = re.compile(r"[\w.,+ -]{1,64}")
_ACCESS_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20}|sk-[\w-]{20}|gh[pousr]_[A-Za-z0-9]{20}|AKIA[A-Z0-9]{16}")
_LONGEST = 100
# transformers records where it loaded a model, tokenizer or processor from, and older releases saved that.
_ORIGIN_KEYS = {"_name_or_path", "name_or_path", "cache_dir", "use_auth_token"}


def hub_id(name: str, kind: RepoKind) -> str | None:
    """The name, if it is a hub repository's.

    A relative path looks the same, and may be gone by now. So only a repository that was downloaded counts.
    """
    if not hub.could_be_hub_id(name) or os.path.lexists(name):
        return None
    cached = Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}", "snapshots")
    return name if os.path.lexists(cached) else None


def public_name(name: str, kind: RepoKind = "model") -> str:
    """A hub id in full, and of any other path or URL only the last part."""
    if name.endswith(IN_MEMORY):
        return "rows from Python"
    if hub_id(name, kind):
        return name
    if "{" in name:  # the text of a template
        return HIDDEN
    if "://" in name:
        address = re.split(r"[?#;]", name.rpartition("://")[2].rpartition("@")[2])[0]
        has_query = re.search(r"[?#;].*(@|://)", name)  # which cannot be told from a password
        name = "" if has_query else address.partition("/")[2]
    *parents, last = re.split(r"[/\\]+", name.rstrip("/\\"))
    is_home = last.startswith("~") or last in _user_names() or parents[-1:] in (["home"], ["Users"])
    if is_home or last in ("", ".", "..") or _ACCESS_TOKEN.search(last):
        return HIDDEN
    return "".join(letter if letter.isprintable() else "?" for letter in last[:_LONGEST])


def public_function(name: str) -> str:
    """The function of `file.py:name` or `module:name`, without its file or module."""
    return public_word(name.rpartition(":")[2])


def public_word(text: str) -> str:
    """A short word such as a split's name. Anything that could be a path or a secret is hidden."""
    return text if _WORD.fullmatch(text) and not _ACCESS_TOKEN.search(text) else HIDDEN


def remove_local_paths(folder: Path) -> None:
    """Removes from an export's config files the paths that they were once loaded from."""
    for path in folder.glob("*config.json"):
        content = read_json(path)
        cleaned = _without_origins(content)
        if path.name == "tokenizer_config.json":  # its files are found by their usual names
            cleaned = {key: value for key, value in cleaned.items() if not _names_a_path(key, value)}
        if cleaned != content:
            write_json(path, cleaned)


def _without_origins(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_origins(item) for key, item in value.items() if key not in _ORIGIN_KEYS}


def _names_a_path(key: str, value: Any) -> bool:
    return key.endswith(("_file", "_path")) and isinstance(value, str) and ("/" in value or "\\" in value)


def _user_names() -> set[str]:
    names = set()
    with suppress(RuntimeError):
        names.add(Path.home().name)
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names
