"""A model as the user named it: its config and tokenizer at once, and its weights only when they are asked for."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from drivetrain.checkpoints import locate
from drivetrain.checkpoints.compressed import qat_matrices
from drivetrain.checkpoints.hf import FolderWeights, StoredWeights
from drivetrain.checkpoints.initial_weights import InitialWeights
from drivetrain.checkpoints.megatron.weights import MegatronWeights
from drivetrain.checkpoints.peft.names import ADAPTER_CONFIG, ADAPTER_TENSORS
from drivetrain.checkpoints.peft.reading import read_changes
from drivetrain.checkpoints.peft.weights import AdapterWeights, trained_changes
from drivetrain.checkpoints.quantized_base import quantization_of
from drivetrain.checkpoints.run_checkpoint import CheckpointWeights, RunCheckpoint, has_own_head
from drivetrain.checkpoints.source_config import SourceConfig
from drivetrain.checkpoints.transformers_weights import StoredLayout, TransformersWeights
from drivetrain.config.lora import LoraConfig
from drivetrain.errors import InputError, blame
from drivetrain.kernels.quantization import require
from drivetrain.model.canonical import (
    canonical_shapes,
)
from drivetrain.model.image_encoder import FeatureCache
from drivetrain.model.spec import ModelSpec, Quantization
from drivetrain.storage import checksum


class ModelSource(SourceConfig):
    """A model to load: a Hugging Face folder, an adapter, a preset, or Megatron's or a run's checkpoint."""

    @cached_property
    def weights(self) -> StoredWeights | None:
        """The stored base weights, or None for a random model."""
        if self.settings.init == "random":
            return None
        if self.saved and self.origin:
            if not self.saved.lora:
                return CheckpointWeights(self.folder, self._stored_spec, self.origin.tensor)
            if not self.origin.weights:
                raise InputError(f"{self.name} holds adapters for random weights; name the run's model/ instead")
            return self.origin.weights
        with self._blaming_base(), blame(self.base.source):
            if self.megatron:
                return MegatronWeights(self.megatron.tensors, self.megatron.args, self.family, self._stored_spec)
            folder = locate.with_files(self.base.source, self.folder, locate.WEIGHT_FILES)
            if self._stored_spec.config:
                return TransformersWeights(folder, self._stored_spec)
            return FolderWeights(folder, self.family, self._stored_spec)

    @cached_property
    def stored_layout(self) -> StoredLayout:
        """For a model that transformers builds, how an export stores its tensors: as its own files do."""
        if self.origin:
            return self.origin.stored_layout
        return self.weights.layout if isinstance(self.weights, TransformersWeights) else StoredLayout(self.spec)

    @property
    def spare(self) -> dict[str, Tensor]:
        """The stored tensors that are not loaded, and that an export keeps, on the meta device."""
        if self.origin:
            return self.origin.spare
        if not isinstance(self.weights, FolderWeights | TransformersWeights):
            return {}
        widened = self.weights.files.quantized  # bf16 is far finer than those were, and half the size of fp32
        return {key: self._grown(x.bfloat16() if key in widened else x) for key, x in self.weights.spare.items()}

    def _grown(self, spare: Tensor) -> Tensor:
        """A spare tensor, with rows for any added tokens if it is a copy of the embedding or the head."""
        if spare.shape != (self._stored_spec.vocab_size, self.spec.hidden_size):
            return spare
        return torch.cat([spare, spare.mean(0).expand(self.spec.vocab_size - len(spare), -1)])

    def spare_tensor(self, key: str) -> Tensor:
        """One of those, with its values."""
        if self.origin:
            return self.origin.spare_tensor(key)
        assert isinstance(self.weights, FolderWeights | TransformersWeights)
        return self._grown(self.weights.files.read(key))

    @cached_property
    def adapters(self) -> list[AdapterWeights]:
        """The adapters to merge into the base weights, if this source is an adapter or a LoRA checkpoint."""
        if self.weights and self.saved and self.saved.lora and self.origin:
            self.origin.open()
            own = self.origin.adapter_weights(self.saved.trained(self.origin.spec), self.saved.lora)
            return [*self.origin.adapters, own]
        if self.weights is None or not (self._own_folder / ADAPTER_CONFIG).exists():
            return []
        with blame(self.name):
            return [read_changes(locate.with_files(self.name, self._own_folder, [ADAPTER_TENSORS]), self.weights)]

    def adapter_weights(self, trained: dict[str, Tensor], lora: LoraConfig) -> AdapterWeights:
        """What a run's adapters do to this model."""
        return trained_changes(trained, lora, self.spec, self.initial.unmerged)

    def open(self) -> None:
        """Checks the weights' files. They can show that the head is not tied after all, or that it has more rows."""
        if self.weights and (not self.weights.spec.tied_embeddings or any(changes.unties for changes in self.adapters)):
            self.untie()
        if (rows := max([0, *(changes.vocab_size for changes in self.adapters)])) > self.spec.vocab_size:
            self.text_config["vocab_size"], self.spec = rows, replace(self.spec, vocab_size=rows)
        if self._skips_merged:
            self._check_merged()
        if self.spec.quantize and not self.spec.quantize.matrices:
            found = quantization_of(self.spec, bool(self.quantize), self.weights, self.adapters)
            self.spec = replace(self.spec, quantize=found if found.matrices else None)

    def train_through(self, scheme: str | None) -> None:
        """Has its matrices rounded for every pass and for the export, if `train.qat` names a scheme."""
        if scheme:
            require("compressed_tensors", "train.qat")
            self.spec = replace(self.spec, qat=Quantization(scheme, qat_matrices(self.spec, scheme)))

    def as_adapter(self) -> "ModelSource | None":
        """A LoRA run's merged model, as the adapter beside it, if that and its base still give the same weights."""
        beside = locate.adapter_beside(self.folder.absolute())
        if self.base is not self.settings or not (beside / ADAPTER_CONFIG).exists():
            return None
        with suppress(InputError):
            under = ModelSource(self.settings.model_copy(update={"source": str(beside)}), self.seed, vision=self.vision)
            under.train_tokens(list(self.spec.trained_ids))
            under.device = self.device
            theirs, ours, sizes = under.reader(), self.reader(), canonical_shapes(replace(self.spec, mtp_depth=0))
            name = next(iter(under.adapters[0].factors))
            if canonical_shapes(under.spec) == sizes:
                merged = ours(name, sizes[name]).float()
                return under if torch.allclose(theirs(name, sizes[name]), merged, rtol=2**-7, atol=1e-6) else None
        return None

    def _check_merged(self) -> None:
        """Refuses a merged model that the adapter which was taken in its place does not give."""
        merged = ModelSource(self.settings.model_copy(update={"quantize": None}), self.seed, vision=self.vision)
        merged.device, self._skips_merged = self.device, False
        if not merged.as_adapter():
            raise InputError(
                f"model.quantize needs the base and the adapter of {self.name} apart, and {self._own_folder} with "
                f"{self.base.source} no longer gives it. To quantise the merged model itself, move that adapter away"
            )

    @property
    def initial(self) -> InitialWeights:
        """Its tensors as training starts, for the spec as it now stands."""
        new = slice(self.known_tokens, len(self.tokenizer)) if self.added_tokens else None
        return InitialWeights(
            self.spec, self.weights, self.adapters, new, self.seed, self.settings.pretrains, self.device
        )

    def reader(self) -> Callable[[str, tuple[int, ...]], Tensor]:
        """A function from a canonical tensor's name and size to its value as training starts."""
        self.open()
        return self.initial.read

    def tensor(self, name: str) -> Tensor:
        """One canonical tensor, as training starts."""
        read = self.reader()
        return read(name, canonical_shapes(self.spec)[name])

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each canonical tensor in turn, as training starts."""
        read = self.reader()
        return ((name, read(name, size)) for name, size in canonical_shapes(self.spec).items())

    def with_random_weights(self, spec: ModelSpec) -> "ModelSource":
        """A random model of another architecture, with this one's tokenizer. It cannot be exported."""
        other = copy.copy(self)
        other.settings, other.spec, other.weights = self.settings.model_copy(update={"init": "random"}), spec, None
        other.adapters, other.image_features, other._skips_merged = [], FeatureCache(), False
        other.quantize = self.spec.quantize.scheme if self.spec.quantize else None
        other.spec = replace(spec, quantize=Quantization(other.quantize) if other.quantize else None)
        other.train_through(self.spec.qat.scheme if self.spec.qat else None)
        return other

    @cached_property
    def fingerprint(self) -> str:
        if self.weights is None:
            return f"random {self.seed}"
        files = () if not self.adapters else ("manifest.json",) if self.saved else (ADAPTER_CONFIG, ADAPTER_TENSORS)
        return " ".join([self.weights.fingerprint(), *(checksum(self._own_folder / file) for file in files)])

    def _started_from(self, saved: RunCheckpoint) -> Self:
        record, known = saved.record, saved.record.get("fingerprints", {})
        with blame(f"the run in {saved.run} takes its config and tokenizer from its model.source"):
            source = type(self)(saved.origin, record["train"]["seed"], saved.started, saved.config.vision)
            changed = not saved.exported and known.get("config") != source.config_fingerprint()
            if changed or (saved.lora and not saved.exported and known.get("base") != source.fingerprint):
                raise InputError(f"{source.name} has changed since the run began")
        source.train_tokens(saved.record.get("lora_tokens", []))
        if has_own_head(saved.checkpoint):
            source.untie()
        end = saved.record.get("end_token")
        if saved.is_pretraining:
            source.add_mtp_layers(record["mtp"]["depth"])
            end = record["data"]["eod"]
        elif "end_token" not in saved.record and source.renderer.has_template and not record["data"]["raw"]:
            end = source.renderer.end_of_turn
        if end is not None:
            source.end_with(end)
        return source
