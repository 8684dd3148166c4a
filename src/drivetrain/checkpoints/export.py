"""Writes a folder that transformers loads, and one that PEFT does."""

import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drivetrain.checkpoints import remote_code_tokenizer
from drivetrain.checkpoints.compressed import compressed, quantization_config, rounded_keys
from drivetrain.checkpoints.hf import stored_tensors
from drivetrain.checkpoints.locate import adapter_beside
from drivetrain.checkpoints.model_card import Training, write_card
from drivetrain.checkpoints.peft.rope import write_rope
from drivetrain.checkpoints.peft.writing import write_adapter
from drivetrain.checkpoints.public_names import remove_local_paths
from drivetrain.checkpoints.quantized_base import record_scheme
from drivetrain.checkpoints.source import ModelSource
from drivetrain.checkpoints.tensor_files import INDEX
from drivetrain.checkpoints.tokenizer_files import ODD_TEXT, check_ids, unreadable, write_tokenizer
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import RopeConfig
from drivetrain.data.chat.tokenizer import Tokenizer
from drivetrain.model.canonical import canonical_roles, canonical_shapes, transformers_names
from drivetrain.model.implementation import exported_config
from drivetrain.model.names import EMBEDDING, HEAD, SCORE
from drivetrain.model.roles import Role
from drivetrain.model.spec import ModelSpec
from drivetrain.model.transformers_backbone import build
from drivetrain.storage import publish, write_json, write_tensors

SHARD_BYTES = 2**30

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class ExportSettings:
    """How a trained model is exported."""

    dtype: str = "float32"
    merged: bool = True
    """With LoRA, whether the merged model is written as well as the adapter."""
    training: Training | None = None
    """What the model card says of the training."""

    @classmethod
    def of(cls, training: Training) -> "ExportSettings":
        """Those that a run's config asks for."""
        return cls(training.config.run.export_dtype, training.config.run.export_merged, training)


def export_model(
    destination: Path, source: ModelSource, tensors: NamedTensors, dtype: str | None, training: Training | None = None
) -> None:
    """Writes the canonical tensors, in their order, with a card and the source's config, tokenizer and stop tokens.

    With no dtype, each tensor keeps the one that it has in the source.
    """
    planned = outline(source, dtype)
    dtype = dtype or str(source.weights.dtype(EMBEDDING) if source.weights else torch.float32).removeprefix("torch.")
    config = _config(source) | {"dtype": dtype, "torch_dtype": dtype}
    stored = _stored(source, tensors, source.spare_tensor)
    if qat := source.spec.qat:
        config["quantization_config"] = quantization_config(source.spec, config)
        keys = rounded_keys(source.spec, partial(_stored, source, spare=source.spare.__getitem__))
        planned, stored = dict(compressed(planned.items(), keys, qat.scheme)), compressed(stored, keys, qat.scheme)
    with publish(destination) as folder:
        folder.mkdir()
        write_json(folder / "config.json", config)
        _write_tokenizer(folder, source)
        remove_local_paths(folder)
        write_card(folder, source, training)
        _write_weights(folder, planned, stored)


def write_tokenizer_files(folder: Path, source: ModelSource) -> None:
    """Writes the tokenizer and the generation config into a folder of their own."""
    write_json(folder / "config.json", exported_config(source.config))  # transformers chooses its class by this
    _write_tokenizer(folder, source)
    (folder / "config.json").unlink()
    remove_local_paths(folder)


def check_tokenizer(source: ModelSource) -> None:
    """Checks before training that the export will give the ids that are trained on.

    Where it may not, each text is tried.
    """
    with tempfile.TemporaryDirectory() as name:
        write_json(Path(name, "config.json"), exported_config(source.config))
        reader = _write_tokenizer(Path(name), source, generation=False)

    def check(text: str, ids: list[int]) -> None:
        if reader and reader.encode(text, add_special_tokens=False, verbose=False) != ids:
            raise unreadable(reader, text)

    if reader and source.settings.pretrains:  # a corpus has every kind of text
        check_ids(reader, source.tokenizer, ODD_TEXT)
    elif reader:
        source.renderer.check, source.renderer.exported_tokenizer = check, reader


def export_adapted(
    destination: Path, source: ModelSource, lora: LoraConfig, trained: dict[str, Tensor], settings: ExportSettings
) -> None:
    """Writes a LoRA run's adapter, and unless the settings say otherwise, the model with it merged in.

    The base is read again, as training may have rounded its copy. Random weights are stored nowhere that an adapter
    could name, so with those there is only the merged model.
    """
    source.open()
    if source.weights:
        _export_adapter(adapter_beside(destination), source, lora, trained, settings.training)
    if not settings.merged:
        return
    changes, result = source.adapter_weights(trained, lora), copy.copy(source)
    if changes.unties:
        result.config = copy.deepcopy(source.config)
        result.untie()

    def merged() -> Iterator[tuple[str, Tensor]]:
        read, initial = source.reader(), source.initial
        for name, size in canonical_shapes(replace(result.spec, mtp_depth=0)).items():
            if name in (EMBEDDING, HEAD):
                yield name, changes.merged(name, initial.merged(name, changes.replaced(name, initial.unmerged(name))))
            else:
                yield name, changes.merged(name, changes.replaced(name, read(name, size)))

    export_model(destination, result, merged(), settings.dtype, settings.training)


def _export_adapter(
    destination: Path, source: ModelSource, lora: LoraConfig, trained: dict[str, Tensor], training: Training | None
) -> None:
    """Writes a PEFT folder for the run's adapter, together with any that it started from."""
    under = source.as_adapter() or source
    assert under.weights and lora.rank
    changes, local = under.adapter_weights(trained, lora), Path(under.base.source).expanduser().exists()
    settings = {"base_model_name_or_path": str(under.base_folder.absolute()) if local else under.base.source}
    own = {"revision": under.base.revision, "r": lora.rank, "lora_alpha": lora.scale * lora.rank}

    def before(name: str) -> Tensor:
        return changes.replaced(name, under.initial.unmerged(name))

    with publish(destination) as folder:
        folder.mkdir()
        stack = [*under.adapters, changes]
        write_adapter(folder, stack, before, under.weights, settings | own | {"lora_dropout": lora.dropout})
        if source.settings.rope != RopeConfig() or under.has_own_rope:
            write_rope(folder, source.config)
        if under.quantize:
            record_scheme(folder, under.quantize)
        _write_tokenizer(folder, source)
        remove_local_paths(folder)
        write_card(folder, under, training, is_adapter=True)


def _config(source: ModelSource) -> dict[str, Any]:
    """The exported `config.json`, with the end token that was trained among its own."""
    config, end = exported_config(source.config), source.end_token
    if source.spec.unused_layers and not source.spare:  # or a server would look for their weights
        config.pop("num_mtp_layers", None)
        config["num_nextn_predict_layers"] = 0
    listed = source.special_ids("eos_token_id")
    if end is None or end == listed or (isinstance(listed, list) and end in listed):
        return config
    return config | {"eos_token_id": [end, *listed] if isinstance(listed, list) else end}


def _write_tokenizer(folder: Path, source: ModelSource, generation: bool = True) -> Tokenizer | None:
    """Writes the tokenizer and the generation config, which names the stop tokens too.

    It returns what `write_tokenizer` does.
    """
    if generation and not source.spec.num_labels:
        stops = source.stop_tokens[0] if len(source.stop_tokens) == 1 else source.stop_tokens or None
        special = {key: source.special_ids(key) for key in ("bos_token_id", "pad_token_id")}
        special = {key: value for key, value in special.items() if value is not None}
        # With this mark, transformers would rebuild the generation config from config.json.
        settings = {key: value for key, value in (source.generation or special).items() if key != "_from_model_config"}
        write_json(folder / "generation_config.json", settings | {"eos_token_id": stops})
        if source.has_tokenizer and source.processor:
            source.processor.write(folder)
    if source.has_tokenizer:
        files, end = source.tokenizer_files, source.end_token
        return write_tokenizer(
            folder, source.tokenizer, files, source.has_new_template, end, bool(source.spec.num_labels)
        )
    if source.remote_code_tokenizer:
        remote_code_tokenizer.copy(source.remote_code_tokenizer, folder)
    return None


def outline(source: ModelSource, dtype: str | None) -> dict[str, Tensor]:
    """The tensors that an export will hold, without their values."""

    def empty(name: str, size: tuple[int, ...]) -> Tensor:
        name = EMBEDDING if name == HEAD and source.weights and source.weights.spec.tied_embeddings else name
        name = EMBEDDING if name == SCORE and source.weights and not source.weights.spec.num_labels else name
        kind = source.weights.dtype(name) if source.weights and not dtype else getattr(torch, dtype or "float32")
        return torch.empty(size, dtype=fixed.get(name, kind), device="meta")

    fixed = _fixed_dtypes(source.spec)
    kept = {name: empty(name, size) for name, size in canonical_shapes(replace(source.spec, mtp_depth=0)).items()}
    stored = _stored(source, kept.items(), source.spare.__getitem__)
    return {name: tensor if tensor.is_meta else tensor.to("meta", kept[EMBEDDING].dtype) for name, tensor in stored}


def _stored(source: ModelSource, tensors: NamedTensors, spare: Callable[[str], Tensor]) -> NamedTensors:
    """Canonical tensors as the files hold them. `spare` reads those that transformers does not load, which follow."""
    spec = replace(source.spec, mtp_depth=0)
    stored = source.stored_layout.stored(tensors, spec) if spec.config else stored_tensors(tensors, spec)
    return chain(stored, ((key, spare(key)) for key in source.spare))


def _fixed_dtypes(spec: ModelSpec) -> dict[str, torch.dtype]:
    """The canonical tensors that transformers never narrows, with their types."""
    if not spec.config:
        return {name: torch.float32 for name, role in canonical_roles(spec).items() if role is Role.EXPERT_BIAS}
    model = build.skeleton(build.current_config(spec))
    return {name: kind for name, own in transformers_names(spec).items() if (kind := build.fixed_dtype(model, own[0]))}


def _write_weights(folder: Path, planned: dict[str, Tensor], tensors: NamedTensors) -> None:
    """Writes the tensors in shards that are named as transformers names them."""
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
