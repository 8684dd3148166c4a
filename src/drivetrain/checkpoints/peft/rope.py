"""The rope settings that an adapter was trained with, where they are not its base's. PEFT has no place for them."""

from pathlib import Path
from typing import Any

from drivetrain.model.transformers_backbone import build
from drivetrain.storage import read_versioned, write_json

ADAPTER_ROPE, _VERSION = "adapter_rope.json", 1


def with_rope(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A base's config with the rope that the adapter in `folder` was trained with."""
    if not (folder / ADAPTER_ROPE).exists():
        return config
    own = read_versioned(folder / ADAPTER_ROPE, _VERSION)
    kept = {key: value for key, value in build.text_config(config).items() if not key.startswith("rope_")}
    kept |= {key: own.get(key) for key in ("rope_parameters", "max_position_embeddings")}
    return kept if build.text_config(config) is config else config | {"text_config": kept}


def write_rope(folder: Path, config: dict[str, Any]) -> None:
    own = {key: build.text_config(config)[key] for key in ("rope_parameters", "max_position_embeddings")}
    write_json(folder / ADAPTER_ROPE, {"format_version": _VERSION} | own)
