"""Reads scripts, YAML and JSON, within limits."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from drivetrain.errors import InputError, first_line

MAX_TEXT = 2**18  # characters
MAX_VALUES = 20_000

Document = dict[str, Any]


def checked_text(text: str, name: object) -> str:
    """The text, unless it is too long, or has a NUL or half of a surrogate pair."""
    if len(text) > MAX_TEXT:
        raise InputError(f"{name} has more than {MAX_TEXT:,} characters, which is the limit")
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in set(text)):
        raise InputError(f"{name} is not UTF-8 text, or has a NUL byte")
    return text


def is_document(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml", ".json"))


def parse_document(text: str, name: str) -> Document:
    """The settings in YAML or JSON text."""
    is_json = name.lower().endswith(".json")
    try:
        content = json.loads(text) if is_json else _yaml(text, name)
        content = _plain(content, name)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{name} is not valid {'JSON' if is_json else 'YAML'}: {_problem(error)}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    if not (isinstance(content, dict) and content):
        raise InputError(f"{name} should hold settings, each under its name")
    return content


def leaves(document: Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A document's values under dotted keys."""
    for key, value in document.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _yaml(text: str, name: str) -> Any:
    """Loads YAML that stays within the limits. Aliases are counted as what they stand for, before anything is built."""
    waiting, count, size = [yaml.compose(text, yaml.SafeLoader)], 0, 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            waiting += [part for item in node.value for part in (item if isinstance(item, tuple) else [item])]
        elif node:
            size += len(node.value)
        if (count := count + 1) + len(waiting) > MAX_VALUES or size > MAX_TEXT:
            raise InputError(f"{name} expands to more than {MAX_VALUES:,} values or {MAX_TEXT:,} characters")
    try:
        return yaml.safe_load(text)
    except (LookupError, AttributeError) as error:  # as for `!!bool maybe`
        raise ValueError(f"a value does not fit its tag ({error})") from None


def _plain(value: Any, name: str, depth: int = 0) -> Any:
    """A value of only JSON's types. Keys, dates and the like become text."""
    if depth > 20:
        raise RecursionError
    if isinstance(value, dict):
        return {checked_text(str(key), name): _plain(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, name, depth + 1) for item in value]
    text = checked_text(str(value), name)
    return value if value is None or isinstance(value, int | float) else text


def _problem(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, in line {error.problem_mark.line + 1}"
    return first_line(error)
