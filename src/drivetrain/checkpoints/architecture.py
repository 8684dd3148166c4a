"""What a model's folder says of its architecture and tokenizer, read without loading either."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from drivetrain.checkpoints.locate import base_of, model_folder
from drivetrain.checkpoints.megatron.checkpoint import MegatronCheckpoint, find_iteration
from drivetrain.checkpoints.peft.rope import with_rope
from drivetrain.checkpoints.quantized_base import recorded_scheme, stored_scheme
from drivetrain.checkpoints.run_checkpoint import RunCheckpoint
from drivetrain.checkpoints.run_record import is_checkpoint
from drivetrain.config.model import ModelConfig
from drivetrain.config.vision import VisionConfig
from drivetrain.data.chat.tokenizer import has_tokenizer
from drivetrain.data.images.processor import has_processor
from drivetrain.errors import InputError, blame
from drivetrain.model.implementation import read_spec, standard_config
from drivetrain.model.spec import ModelSpec, Quantization
from drivetrain.storage import read_json


def source_spec(settings: ModelConfig, vision: VisionConfig | None = None) -> ModelSpec:
    """A model's `ModelSpec`, without loading its tokenizer.

    So it is quicker than a `ModelSource`, but the vocabulary lacks any added tokens.
    """
    if is_checkpoint(own := model_folder(settings)):
        return source_spec(RunCheckpoint(own).origin, vision)
    base, folder = base_of(settings, own)
    return read_architecture(folder, settings, base.source, own, vision or VisionConfig())[2]


def read_architecture(
    folder: Path, settings: ModelConfig, name: str, own: Path, vision: VisionConfig
) -> tuple[MegatronCheckpoint | None, dict[str, Any], ModelSpec]:
    """The config and shape in `folder`, with any Megatron checkpoint. `own` differs from it for an adapter."""
    megatron = open_megatron(folder)
    with blame(name):
        if not (megatron or (folder / "config.json").exists()):
            raise InputError("there is no config.json, and no Megatron checkpoint: no iter_* folder or .metadata")
        stored = megatron.config if megatron else read_json(folder / "config.json")
        config = standard_config(with_rope(stored, own), settings)
        spec = read_spec(config, settings.implementation, vision if has_processor(folder) else None)
        if megatron and spec.transformers:
            why = spec.transformers.reason
            raise InputError(f"only our decoder reads a Megatron checkpoint, and {why}; `drivetrain convert` it first")
        found = recorded_scheme(own) or stored_scheme(stored) if settings.init == "pretrained" else None
        if scheme := settings.quantize or found:
            spec = replace(spec, quantize=Quantization(scheme))
        return megatron, config, spec


def open_megatron(folder: Path) -> MegatronCheckpoint | None:
    """The latest Megatron checkpoint in a folder, if it has any."""
    if not (iteration := find_iteration(folder)):
        return None
    with blame(iteration):
        return MegatronCheckpoint(iteration)


def own_tokenizer(own: Path, base: Path, megatron: MegatronCheckpoint | None) -> tuple[Path, Path | None]:
    """The path at which a source's own tokenizer would be, with any file of merges."""
    return (own, None) if has_tokenizer(own) else (megatron and megatron.tokenizer()) or (base, None)
