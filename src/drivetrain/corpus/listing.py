"""Blends as Megatron lists them: prefixes, each after its weight or all without."""

import math
from pathlib import Path
from typing import Any

from drivetrain.config.loading import load_config
from drivetrain.config.pretrain import Corpora
from drivetrain.data.files import read_lines
from drivetrain.errors import InputError, blame
from drivetrain.formats.storage import read_json

_WEIGHTS = {"train": "weights", "valid": "valid_weights", "test": "test_weights"}


def with_listed(settings: Corpora) -> Corpora:
    """The settings with the content of `data.blend` in its place."""
    if not settings.blend:
        return settings
    path = Path(settings.blend).expanduser()
    text = " ".join(line for line in read_lines(path) if not line.startswith("#"))
    lists = read_json(path) if text.lstrip().startswith("{") else {"train": text}
    listed: dict[str, Any] = {"blend": None}
    with blame(path):
        for split, words in lists.items():
            if split not in _WEIGHTS:
                raise InputError(f"expected train, valid and test, not {split!r:.60}")
            if words and getattr(settings, split):
                raise InputError(f"data.{split} is given here and in the config")
            if words:
                listed[split], listed[_WEIGHTS[split]] = _sources(
                    words if isinstance(words, list) else str(words).split()
                )
            if words and text.lstrip().startswith("{") and len(listed[split]) == 1:
                listed[_WEIGHTS[split]] = None  # there Megatron ignores a lone weight, which would change the order
        return load_config(Corpora, settings.model_dump(), listed)


def _sources(words: list[Any]) -> tuple[list[str], list[float] | None]:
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
    except (TypeError, ValueError):
        return None
