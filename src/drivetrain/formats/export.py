"""Writes a folder that transformers loads, and one that PEFT does."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.config.lora import Lora
from drivetrain.formats import foreign
from drivetrain.formats.adapter import Factors, merged, write_adapter
from drivetrain.formats.families import exported_config
from drivetrain.formats.source import Source
from drivetrain.formats.storage import publish, write_json, write_tensors
from drivetrain.formats.weights import INDEX, stored_tensors
from drivetrain.model.parts import EMBEDDING, canonical_shapes

SHARD_BYTES = 2**30


def export_model(destination: Path, source: Source, tensors: Iterable[tuple[str, Tensor]], dtype: str | None) -> None:
    """The canonical tensors, in their order, with the source's config, tokenizer, template and stop tokens.

    With no dtype, each tensor keeps the one that it has in the source.
    """
    planned = outline(source, dtype)
    dtype = str(planned[EMBEDDING].dtype).removeprefix("torch.")
    stops = {"eos_token_id": source.stop_tokens[0] if len(source.stop_tokens) == 1 else source.stop_tokens or None}
    config = exported_config(source.config) | {"dtype": dtype, "torch_dtype": dtype}
    special = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    # With this mark, transformers would rebuild the generation config from config.json.
    generation = {key: value for key, value in (source.generation or special).items() if key != "_from_model_config"}

    with publish(destination) as folder:
        folder.mkdir()
        _write_weights(folder, planned, stored_tensors(tensors, source.family, source.shape))
        write_json(folder / "config.json", config)
        write_json(folder / "generation_config.json", generation | stops)
        _write_tokenizer(folder, source)


def adapter_beside(model: Path) -> Path:
    return model.with_name("adapter" if model.name == "model" else f"{model.name}-adapter")


def export_adapted(destination: Path, source: Source, lora: Lora, trained: dict[str, Tensor], dtype: str) -> None:
    """The adapter, and the model with it merged in. The base is read again, as training may have rounded its copy.

    Random weights are stored nowhere that an adapter could name, so with those there is only the merged model.
    """
    names = [name.replace(".lora_A", "") for name in trained if name.endswith(".lora_A.weight")]
    stems = {name: name.removesuffix(".weight") for name in names}
    factors = {n: (trained[f"{s}.lora_A.weight"], trained[f"{s}.lora_B.weight"] * lora.scale) for n, s in stems.items()}
    if source.weights:
        _export_adapter(adapter_beside(destination), source, lora, factors)
    export_model(destination, source, ((name, merged(name, t, factors)) for name, t in source.tensors()), dtype)


def _export_adapter(destination: Path, source: Source, lora: Lora, factors: Factors) -> None:
    assert source.weights and lora.rank
    local = Path(source.base.source).expanduser().exists()
    settings = {"base_model_name_or_path": str(source.base_folder.absolute()) if local else source.base.source}
    own = {"revision": source.base.revision, "r": lora.rank, "lora_alpha": lora.scale * lora.rank}
    with publish(destination) as folder:
        folder.mkdir()
        layers = [each for each in (source.factors, factors) if each]
        write_adapter(folder, layers, source.weights, settings | own | {"lora_dropout": lora.dropout})
        _write_tokenizer(folder, source)


def _write_tokenizer(folder: Path, source: Source) -> None:
    if source.has_tokenizer:
        source.tokenizer.save_pretrained(folder)
    elif source.foreign:
        foreign.copy(source.foreign, folder)


def outline(source: Source, dtype: str | None) -> dict[str, Tensor]:
    """The tensors that an export will hold, without their values."""

    def empty(name: str, size: tuple[int, ...]) -> Tensor:
        kind = source.weights.dtype(name) if source.weights and not dtype else getattr(torch, dtype or "float32")
        return torch.empty(size, dtype=kind, device="meta")

    kept = {name: empty(name, size) for name, size in canonical_shapes(replace(source.shape, ahead=0)).items()}
    stored = stored_tensors(kept.items(), source.family, source.shape)
    return {name: tensor if tensor.is_meta else tensor.to("meta", kept[EMBEDDING].dtype) for name, tensor in stored}


def _write_weights(folder: Path, planned: dict[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """In files named as transformers names them."""
    shards: list[dict[str, Tensor]] = []
    total = room = 0
    for name, tensor in planned.items():
        if tensor.nbytes > max(room, 0):
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name], room, total = tensor, room - tensor.nbytes, total + tensor.nbytes

    values = (tensor for _, tensor in tensors)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors(folder / file, shard, values)
        files |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
