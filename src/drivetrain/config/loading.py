"""Turns files, mappings and flags into one checked config."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from drivetrain.config.base import ConfigSection
from drivetrain.config.data import DataSource
from drivetrain.config.limits import MAX_DEPTH, TOO_DEEP
from drivetrain.config.rows import ROW_KEYS, InMemoryRows, wrap_rows
from drivetrain.config.text import read_text
from drivetrain.errors import InputError, blame, first_line
from drivetrain.remote.urls import without_credentials

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
"""A TOML file, or a mapping whose keys may be nested or dotted."""

Config = TypeVar("Config", bound=ConfigSection)

_MOST_PROBLEMS = 20
# tomllib's time and memory grow with the square of the parts of a key.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")


def load_config(kind: type[Config], *layers: ConfigSource, fallback: Mapping[str, Any] | None = None) -> Config:
    """Merges the layers, later ones winning, and reports everything wrong with the result in one message.

    A dotted key of `fallback` is used only if the result is not valid without it.
    """
    merged: dict[str, Any] = {name: {} for name, field in kind.model_fields.items() if field.is_required()}
    for layer in layers:
        table = _nest(_with_rows_wrapped(layer)) if isinstance(layer, Mapping) else _read_toml(Path(layer))
        _merge(merged, table, kind)
    try:
        return kind.model_validate(merged)
    except ValidationError as error:
        faulty, unused = {next(iter(problem["loc"]), "") for problem in error.errors()}, dict(fallback or {})
        if needed := {key: unused.pop(key) for key in list(unused) if faulty & {"", key.partition(".")[0]}}:
            return load_config(kind, needed, *layers, fallback=unused)
        problems = [_explain(kind, problem) for problem in error.errors()[:_MOST_PROBLEMS]]
        if more := error.error_count() - len(problems):
            problems.append(f"and {more:,} more")
        raise InputError(without_credentials("; ".join(problems))) from None


def keys(kind: type[ConfigSection], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of a config class."""
    for name, field in kind.model_fields.items():
        if section := _section(kind, name):
            yield from keys(section, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flag_value(kind: type[ConfigSection], key: str, text: str) -> Any:
    """Reads a flag's value as TOML, else as a string. `--run.dir 2026` names a folder, so it stays a string."""
    try:
        (value,) = _toml(f"value = {text.lower() if text in ('True', 'False') else text}").values()
    except (ValueError, RecursionError):  # also if a second line sets another key
        return text
    if isinstance(value, str | list | dict):
        return value
    if "#" in text:  # TOML took the rest for a comment
        return text
    fields = dict(keys(kind))
    parent = key.rpartition(".")[0]
    if key in fields and not _accepts(fields[key], value) and _accepts(fields[key], text):
        return text
    if parent in fields and not _accepts(fields[parent], {key.rpartition(".")[2]: value}):
        return text
    return value


def _accepts(field: FieldInfo, value: Any) -> bool:
    """Whether a value is valid for a key."""
    try:
        TypeAdapter(field.rebuild_annotation()).validate_python(value)
    except ValidationError:
        return False
    return True


def _toml(text: str) -> dict[str, Any]:
    """Parses TOML, unless a key has so many parts that it would take too long."""
    if _LONG_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, "the config file")
    with blame(path):
        try:
            return _nest(_toml(text))
        except RecursionError:
            raise InputError(f"a setting {TOO_DEEP}") from None
        except ValueError as error:
            problem = first_line(error)
    raise InputError(f"{path} is not valid TOML: {problem}{_culprit(text, problem)}")


def _culprit(text: str, problem: str) -> str:
    """The line that a TOML error points to, with a hint for Windows paths."""
    if not (found := re.search(r"\(at line (\d+), column \d+\)$", problem)):
        return ""
    line = without_credentials(text.split("\n")[int(found[1]) - 1].strip())
    escapes = "\\" in line and re.search("escaped|hex value", problem, re.IGNORECASE)
    return f", in: {line:.80}" + ("; a path with backslashes goes in single quotes" if escapes else "")


def _section(kind: type[ConfigSection] | None, name: str) -> type[ConfigSection] | None:
    """The class of the section under a name, if it is one."""
    annotation = kind.model_fields[name].annotation if kind and name in kind.model_fields else None
    return annotation if isinstance(annotation, type) and issubclass(annotation, ConfigSection) else None


def _with_rows_wrapped(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A layer in which rows from Python are opaque, so that their columns are not taken for keys."""
    wrapped = dict(table)
    for name, value in table.items():
        if (key := f"{prefix}{name}") in ROW_KEYS:
            wrapped[name] = wrap_rows(value, key)
        elif isinstance(value, Mapping) and not prefix:
            wrapped[name] = _with_rows_wrapped(value, f"{key}.")
    return wrapped


def _nest(value: Any, depth: int = 0) -> Any:
    """A plain copy, with dotted keys turned into tables and paths into strings."""
    if depth > MAX_DEPTH:
        raise InputError(f"a setting {TOO_DEEP}")
    if isinstance(value, list | tuple):
        return [_nest(item, depth + 1) for item in value]
    if not isinstance(value, Mapping):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    table: dict[str, Any] = {}
    for key, item in value.items():
        head, _, rest = str(key).partition(".")
        _merge(table, {head: _nest({rest: item} if rest else item, depth + 1)}, None)
    return table


def _merge(base: dict[str, Any], layer: dict[str, Any], kind: type[ConfigSection] | None) -> None:
    """Merges a layer into `base`. A key in the layer also removes its alternatives."""
    rivals = [key.rpartition(".")[::2] for key in kind.alternatives] if kind else []
    if any(_table(layer, section).get(key) is not None for section, key in rivals):
        for section, key in rivals:
            _table(base, section).pop(key, None)
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value, _section(kind, key))
        else:
            base[key] = value


def _table(tables: dict[str, Any], section: str) -> dict[str, Any]:
    found = tables.get(section) if section else tables
    return found if isinstance(found, dict) else {}


def _explain(kind: type[ConfigSection], problem: Any) -> str:
    """One of pydantic's errors, in terms of our keys."""
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    value = problem["input"]
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        return f"unknown key {key:.200}{_suggestion(kind, key[:200])}"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
    if isinstance(value, InMemoryRows):
        return f"{key.removesuffix('.0')} takes only files and folders in this recipe; write the rows to a file"
    shown = without_credentials(repr(value))[:80]  # once it is cut, a password may no longer look like one
    if problem["type"] == "model_type":
        return f"{key} should be a table, not {shown}"
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {shown}"


# Other trainers' names for a setting, where spelling alone would point to the wrong key.
_SYNONYMS = {"learning_rate": "optim.lr", "output_dir": "run.dir", "model_name_or_path": "model.source"}


def _suggestion(kind: type[ConfigSection], key: str) -> str:
    """A hint at the key that an unknown one may have meant."""
    table, _, name = key.rpartition(".")
    known = [known for known, _ in keys(kind)]
    if table.rpartition(".")[2].isdigit():
        known = [f"{table}.{field}" for field, info in DataSource.model_fields.items() if not info.exclude]
    same_name = [other for other in known if other.endswith(f".{name.lower()}") or other == _SYNONYMS.get(name)]
    nearest = difflib.get_close_matches(key.lower(), same_name or known, n=1, cutoff=0 if same_name else 0.6)
    return f" (did you mean {nearest[0]}?)" if nearest else ""
