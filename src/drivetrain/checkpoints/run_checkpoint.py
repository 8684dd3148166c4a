"""A run's checkpoint as a model's source: its weights, and the model that its config and tokenizer come from."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from drivetrain.checkpoints.run_record import FORMAT_VERSION, recorded_sections, with_absolute_paths, working_directory
from drivetrain.checkpoints.sharded import checkpoint_reader
from drivetrain.config.base import ConfigSection
from drivetrain.config.loading import load_config
from drivetrain.config.lora import LoraConfig
from drivetrain.config.model import ClassifierConfig, ModelConfig, PretrainModelConfig
from drivetrain.config.vision import VisionConfig
from drivetrain.errors import InputError, blame
from drivetrain.model.canonical import trained_shapes
from drivetrain.model.names import HEAD
from drivetrain.model.spec import ModelSpec
from drivetrain.storage import checksum, read_json, read_versioned


class _ModelSections(ConfigSection):
    """The sections of a run's config that say what its checkpoints hold."""

    model: ModelConfig
    lora: LoraConfig = LoraConfig()
    vision: VisionConfig = VisionConfig()


class _PretrainSections(_ModelSections):
    """The same sections, of a pretraining run."""

    model: PretrainModelConfig


class _ClassifierSections(_ModelSections):
    """The same sections, of a reward model's run."""

    model: ClassifierConfig


class RunCheckpoint:
    """A checkpoint with the config of the run that wrote it."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint, self.run = checkpoint, checkpoint.resolve().parent.parent
        with blame(f"{checkpoint} needs the run folder around it"):
            self.record = read_versioned(self.run / "config.json", FORMAT_VERSION)
            if "recipe" not in self.record:
                raise InputError("its config.json names no recipe")
            self.is_pretraining = "mtp" in self.record
            sections = recorded_sections(self.record, _ModelSections.model_fields)
            sections = with_absolute_paths(sections, working_directory(self.run, self.record))
            kind = _ClassifierSections if self.record.get("num_labels") else _ModelSections
            self.config = load_config(_PretrainSections if self.is_pretraining else kind, sections)
        self.lora = self.config.lora if self.config.lora.rank else None
        self.started = datetime.fromisoformat(self.record["started"])

    @cached_property
    def exported(self) -> ModelConfig | None:
        """A model that the run has exported, if there is one. It serves even if the run's source has gone.

        Adapters need their own base, so for a LoRA run only the cold start's export counts.
        """
        names = ["model", "best", "cold"]
        if self.lora:
            names = ["cold"] if (self.run / "cold-start").exists() else []
        folder = next((self.run / name for name in names if (self.run / name).is_dir()), None)
        model = self.config.model
        return model.exported_to(folder) if folder else None

    @property
    def origin(self) -> ModelConfig:
        """The model from which the checkpoint takes its config and tokenizer."""
        return self.exported or self.config.model

    def trained(self, spec: ModelSpec) -> dict[str, Tensor]:
        """The tensors of a LoRA run."""
        sizes = trained_shapes(spec, self.lora)
        read = checkpoint_reader(self.checkpoint, sizes)
        return {name: read(name) for name in sizes}


class CheckpointWeights:
    """The weights of a run's checkpoint, read one canonical tensor at a time."""

    def __init__(self, folder: Path, spec: ModelSpec, frozen: Callable[[str], Tensor]) -> None:
        """`frozen` reads the tensors that the run did not train, from the model that it started from."""
        self.folder, self.spec, self._frozen = folder, spec, frozen
        self._trained = checkpoint_reader(folder, trained_shapes(spec, None))

    def read(self, name: str) -> Tensor:
        return self._frozen(name) if name in self.spec.frozen else self._trained(name)

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def stored_factor(self, name: str) -> int:
        return 1

    def fingerprint(self) -> str:
        return checksum(self.folder / "manifest.json")  # it has the checksums of the files


def has_own_head(checkpoint: Path) -> bool:
    """Whether the checkpoint stores an LM head that is not tied to the embedding."""
    return HEAD in read_json(checkpoint / "manifest.json").get("tensors", ())
