"""A run folder's `config.json` and checkpoints, as other commands and later starts read them."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from drivetrain.config.recipe import RecipeConfig
from drivetrain.config.roles import ROLES, RoleConfig
from drivetrain.errors import InputError
from drivetrain.storage import read_json

FORMAT_VERSION = 1
ADAPTER_ONLY = "ended_with_adapter"
"""The record's mark of a run that has finished without a merged model. An adapter alone may be half of an export."""
FORMER_DEFAULTS = "former_defaults"
"""The record's list of the keys for which the run keeps an earlier release's behaviour."""
SPARE = "by-time"
"""The file that marks a checkpoint which was saved only because time had passed."""

_CHECKPOINT = re.compile(r"step-(\d+)")
_PATHS = (
    "model.source", "model.tokenizer", "model.chat_template", "reference.source", "distill.teacher", "distill.cache",
    "data.train", "data.valid", "data.test", "data.blend", "cold.data", "reward.function", "reward.model",
    "online.tools", "online.environment",
)  # fmt: skip
_FREE_SECTIONS = ("run.", "parallel.", "launch.")
_FREE_KEYS = (
    "train.micro_tokens", "train.recompute", "train.compile", "train.precision", "train.device", "reference.offload",
    "sampling.batch_size", "sampling.cache_gib", "train.fast_kernels", "train.attention", "train.recompute_layers",
    "train.offload_activations", "train.mlp_tile", "data.cache", "data.cache_gib",
    *(f"{role}.{key}" for role in ROLES for key in RoleConfig.model_fields),
)  # fmt: skip


def is_free_key(config: RecipeConfig, key: str) -> bool:
    """Whether a key changes only how a step is computed, and not what it computes."""
    return key.startswith(_FREE_SECTIONS) or key in (*_FREE_KEYS, *config.free_keys)


def run_result(run: Path, record: dict[str, Any]) -> Path | None:
    """A finished run's model, or its adapter if it exported only that. None if it is not finished."""
    if (run / "model").is_dir():
        return run / "model"
    return run / "adapter" if record.get(ADAPTER_ONLY) and (run / "adapter").is_dir() else None


def is_run(folder: Path) -> bool:
    return (folder / "config.json").exists() and "recipe" in read_json(folder / "config.json")


def is_checkpoint(folder: Path) -> bool:
    return (folder / "manifest.json").exists() and "format_version" in read_json(folder / "manifest.json")


def saved_checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoint folders by step, in order."""
    named = ((_CHECKPOINT.fullmatch(path.name), path) for path in run.glob("checkpoints/*"))
    return dict(sorted((int(name[1]), path) for name, path in named if name))


def find_step(folder: Path, step: int | None) -> Path | None:
    """The checkpoint of that step, or the last. None if this is neither a checkpoint nor a run that has one."""
    if is_checkpoint(folder):
        if step not in (None, read_json(folder / "manifest.json").get("step")):
            raise InputError(f"{folder} is one step's checkpoint; to choose another, name the run's folder")
        return folder
    if not is_run(folder):
        return None
    saved = saved_checkpoints(folder)
    if step is not None and step not in saved:
        raise InputError(f"{folder} has no checkpoint of step {step}; it has {', '.join(map(str, saved)) or 'none'}")
    return saved.get(max(saved, default=0) if step is None else step)


def recorded_sections(record: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of these config sections that the record has."""
    return {name: record[name] for name in names if name in record}


def former_defaults(config: RecipeConfig, record: dict[str, Any]) -> dict[str, Any]:
    """The defaults that a run keeps, by key, because the release that began it lacked those keys."""
    kept = {}
    for key, value in config.former_defaults.items():
        section, name = key.split(".")
        if record and (name not in record.get(section, {}) or key in record.get(FORMER_DEFAULTS, ())):
            kept[key] = value
    return kept


def with_defaults(config: RecipeConfig, defaults: dict[str, Any]) -> RecipeConfig:
    """The config with these values for the keys that it was not given."""
    for key, value in defaults.items():
        section, name = key.split(".")
        if name not in getattr(config, section).model_fields_set:
            config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def working_directory(folder: Path, record: dict[str, Any]) -> Path:
    """The directory in which the run was started.

    If the run's folder was named relative to it, the two may since have moved together.
    """
    given = Path(record.get("run", {}).get("dir") or f"runs/{record.get('recipe')}")
    whole = Path(os.path.normpath(folder.absolute())).parts
    if not given.is_absolute() and given.parts and whole[-len(given.parts) :] == given.parts:
        return Path(*whole[: -len(given.parts)])
    return Path(record.get("cwd") or Path.cwd())


def with_absolute_paths(sections: dict[str, Any], base: Path) -> dict[str, Any]:
    """A config's values, with each path that exists from `base` made absolute. Hub ids and the like stay."""

    def absolute(name: str) -> str:
        file, colon, function = name.rpartition(":") if ".py:" in name else (name, "", "")
        path = os.path.join(base, os.path.expanduser(file))  # noqa: PTH111, PTH118 - these take any text
        exists = os.path.exists(path) or os.path.exists(f"{path}.idx")  # noqa: PTH110
        return os.path.realpath(path) + colon + function if exists else name

    sections = {name: dict(section) for name, section in sections.items()}
    for section, key in (each.split(".") for each in _PATHS):
        if key in sections.get(section, {}):
            sections[section][key] = _each_path(sections[section][key], absolute)
    return sections


def local_inputs(config: RecipeConfig) -> list[tuple[str, Path]]:
    """Each file or folder that the config reads, with its key."""
    sections, found = with_absolute_paths(config.model_dump(mode="json"), Path.cwd()), []
    for section, key in (each.split(".") for each in _PATHS):
        value = sections.get(section, {}).get(key)
        for entry in value if isinstance(value, list) else [value]:
            name = entry.get("path") if isinstance(entry, dict) else entry
            if isinstance(name, str) and name.startswith("/"):
                found.append((f"{section}.{key}", Path(name)))
    return found


def _each_path(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to each path in a config value: a string, a table of them or with a `path`, or a list."""
    if isinstance(value, list):
        return [_each_path(item, change) for item in value]
    if isinstance(value, dict):
        return value | {key: _each_path(value[key], change) for key in (["path"] if "path" in value else value)}
    return change(value) if isinstance(value, str) else value
