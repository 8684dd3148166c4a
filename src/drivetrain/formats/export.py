"""Writes a folder that transformers loads."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.formats.families import exported_config
from drivetrain.formats.source import Source
from drivetrain.formats.storage import publish, write_json, write_shards
from drivetrain.formats.weights import INDEX, stored_tensors


def export_model(destination: Path, source: Source, tensors: Mapping[str, Tensor], dtype: str) -> None:
    """The canonical tensors, with the source's config, tokenizer, template and stop tokens."""
    stops = {"eos_token_id": source.stop_tokens[0] if len(source.stop_tokens) == 1 else source.stop_tokens or None}
    config = exported_config(source.config) | {"dtype": dtype, "torch_dtype": dtype}
    special = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    # With this mark, transformers would rebuild the generation config from config.json.
    generation = {key: value for key, value in (source.generation or special).items() if key != "_from_model_config"}

    with publish(destination) as folder:
        folder.mkdir()
        stored = stored_tensors(tensors, source.family, source.shape)
        files = write_shards(folder, "model", ((name, tensor.to(getattr(torch, dtype))) for name, tensor in stored))
        if len(set(files.values())) > 1:
            size = sum(tensor.numel() for tensor in tensors.values()) * getattr(torch, dtype).itemsize
            write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})
        write_json(folder / "config.json", config)
        write_json(folder / "generation_config.json", generation | stops)
        source.tokenizer.save_pretrained(folder)
