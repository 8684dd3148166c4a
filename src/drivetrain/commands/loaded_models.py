"""Configs in which `model.source` is a transformers model that the caller has loaded."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from drivetrain.checkpoints.in_memory import is_loaded_model, is_loaded_tokenizer, save_loaded_model
from drivetrain.config.loading import Config, ConfigSource, load_config
from drivetrain.errors import InputError

_PLACEHOLDER = "(a loaded object)"


@contextmanager
def loaded_config(
    kind: type[Config], *layers: ConfigSource, keep: bool = False, fallback: Mapping[str, Any] | None = None
) -> Iterator[Config]:
    """`load_config`, with a loaded model and tokenizer written to a folder from which every rank can load them.

    The folder is temporary unless it is to be kept, or LoRA's adapter will name it as its base. Then it is in
    `.models` beside the run folder, under a name that follows from its content.
    """
    loaded: dict[str, Any] = {}
    layers = tuple(_without_objects(layer, "", loaded) for layer in layers)
    config: Any = load_config(kind, *layers, fallback=fallback)
    has_tokenizer = config.model.tokenizer == _PLACEHOLDER
    if config.model.source != _PLACEHOLDER:
        if has_tokenizer:
            raise InputError(
                "a loaded model.tokenizer needs a loaded model.source; otherwise give the tokenizer's name"
            )
        yield config
        return
    kept = keep or (hasattr(config, "lora") and config.lora.rank)
    models = Path(config.run.dir or "runs/any").expanduser().absolute().parent / ".models" if kept else None
    with nullcontext(models) if models else tempfile.TemporaryDirectory(prefix="drivetrain-") as parent:
        tokenizer = loaded["model.tokenizer"] if has_tokenizer else None
        folder = save_loaded_model(loaded["model.source"], tokenizer, Path(parent))
        saved = {"source": folder, "tokenizer": None if has_tokenizer else config.model.tokenizer}
        yield load_config(kind, *layers, {"model": saved}, fallback=fallback)


def _without_objects(value: Any, key: str, loaded: dict[str, Any]) -> Any:
    """A config's value at a dotted key, with any loaded model or tokenizer moved to `loaded`."""
    if isinstance(value, Mapping) and key in ("", "model"):
        return {name: _without_objects(item, f"{key}.{name}".lstrip("."), loaded) for name, item in value.items()}
    if key in ("model.source", "model.tokenizer") and (is_loaded_model(value) or is_loaded_tokenizer(value)):
        loaded[key] = value
        return _PLACEHOLDER
    return value
