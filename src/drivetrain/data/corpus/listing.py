"""Blends as Megatron lists them: prefixes, each after its weight or all without."""

import math
import re
from typing import Any

from drivetrain.config.corpus import CorpusConfig
from drivetrain.config.loading import load_config
from drivetrain.config.text import read_text
from drivetrain.data.readers.files import data_path
from drivetrain.errors import InputError, blame
from drivetrain.storage import read_json

_WEIGHTS = {"train": "weights", "valid": "valid_weights", "test": "test_weights"}
_COMMENT = re.compile(r"(?<![^\s\ufeff])#.*|\ufeff")
_JSON = re.compile(r'(?<!\S)\{(?!\w)|\{"')  # wherever it starts, since a comment or a fence may come first


def with_listed(settings: CorpusConfig) -> CorpusConfig:
    """The settings with the content of `data.blend` in its place."""
    if not settings.blend:
        return settings
    path = data_path(settings.blend)
    text = _COMMENT.sub("", read_text(path, "the blend"))
    is_json = bool(_JSON.search(text)) or text.lstrip().startswith("{")
    lists = {name.lower(): words for name, words in read_json(path).items()} if is_json else {"train": text.split()}
    listed: dict[str, Any] = {"blend": None, "valid": settings.valid, "test": settings.test}  # a dump has no rows
    with blame(path):
        for split, words in lists.items():
            if split not in _WEIGHTS:
                raise InputError(f"expected train, valid and test, not {split!r:.60}")
            if not words:
                continue
            if getattr(settings, split):
                raise InputError(f"data.{split} is given here and in the config")
            listed[split], weights = _sources(words if isinstance(words, list) else str(words).split())
            # In JSON, Megatron ignores a lone weight, which would change the order.
            listed[_WEIGHTS[split]] = None if is_json and len(listed[split]) == 1 else weights
        if not listed.get("train"):
            raise InputError("it lists no sources to train on")
        return load_config(CorpusConfig, settings.model_dump(), listed)


def _sources(words: list[Any]) -> tuple[list[str], list[float] | None]:
    """A listed blend's prefixes, and its weights if it has any."""
    numbers = [_number(word) for word in words]
    if all(number is None for number in numbers):
        return list(map(str, words)), None
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(words):
        raise InputError("give a weight before every prefix, or before none")
    return list(map(str, words[1::2])), weights


def _number(word: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(word)) else None
    except (TypeError, ValueError, OverflowError):
        return None
