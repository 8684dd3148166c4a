"""The tensors of a Hugging Face folder, as canonical tensors and back."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from drivetrain.checkpoints.tensor_files import TensorFiles
from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.families import FAMILIES
from drivetrain.model.families.family import replaced
from drivetrain.model.layer_specs import MoeSpec
from drivetrain.model.names import EMBEDDING, HEAD
from drivetrain.model.places import Place, joined, places_of
from drivetrain.model.spec import ModelSpec

_SHARED_DOWN, _SHARED_GATE = "shared_expert.down_proj.weight", "shared_expert_gate.weight"


class StoredWeights(Protocol):
    """A model's weights on disk, in any format, which are read by canonical name."""

    spec: ModelSpec

    def read(self, name: str) -> Tensor: ...

    def dtype(self, name: str) -> torch.dtype:
        """A type that holds the tensor exactly."""

    def stored_factor(self, name: str) -> int: ...

    def fingerprint(self) -> str: ...


class FolderWeights:
    """The weights in a Hugging Face folder.

    It accounts for every tensor from the files' headers, before any is read. As in transformers, a stored head that
    differs from the embedding is kept, and its `spec` is then not tied.
    """

    def __init__(self, folder: Path, family: str, spec: ModelSpec) -> None:
        self.family, self.spec, self.files, own = family, spec, TensorFiles(folder), FAMILIES[spec.family]
        self._keys = {replaced(key, own.spellings): key for key in self.files.headers}  # by their usual spelling
        tables = own.stored_name(EMBEDDING), HEAD
        if spec.tied_embeddings and set(tables) <= self._keys.keys():
            self.spec = replace(spec, tied_embeddings=torch.equal(*map(self._read, tables)))
        shapes = canonical_shapes(self.spec)
        forms = [places_of(shapes, own), places_of(shapes, own, stacked=True)]
        self.places = {name: self._find(name, size, [form[name] for form in forms]) for name, size in shapes.items()}
        unused = "|".join(str(spec.num_layers + layer) for layer in range(min(spec.unused_layers, 64)))
        self.spare: dict[str, Tensor] = {}
        """The stored tensors that no model loads and an export keeps, on the meta device."""
        for name in sorted(self._keys.keys() - {place.stored for place in self.places.values()}):
            if own.unused and re.search(own.unused.format(layers=f"({unused or '$^'})"), name):
                self.spare[self._keys[name]] = self._header(name)
            elif not (own.ignored and re.search(own.ignored, name)):
                self._check_spare(name)

    def read(self, name: str) -> Tensor:
        place = self.places[name]
        tensor = place.within(self._read(place.stored, place.expert))
        return tensor if (factor := self.stored_factor(name)) == 1 else tensor.float() / factor

    def dtype(self, name: str) -> torch.dtype:
        kind = self._header(self.places[name].stored).dtype
        return kind if kind.itemsize == 2 else torch.float32

    def stored_factor(self, name: str) -> int:
        """The factor by which a tensor is stored scaled.

        An ungated shared expert's output is stored doubled if a gate of zeros, which halves it, is beside it.
        """
        gated = name.endswith(_SHARED_DOWN) and name.replace(_SHARED_DOWN, _SHARED_GATE) in self._keys
        return 2 if gated and is_stored_doubled(name, self.spec) else 1

    def scheme(self, name: str) -> str | None:
        """The value of `model.quantize` in which a tensor is stored, if there is one."""
        return self.files.scheme(self._keys[self.places[name].stored]) if name in self.places else None

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def _header(self, stored: str) -> Tensor:
        return self.files.headers[self._keys[stored]]

    def _read(self, stored: str, expert: int | None = None) -> Tensor:
        return self.files.read(self._keys[stored], expert)

    def _find(self, name: str, size: tuple[int, ...], usual: list[Place]) -> Place:
        """The first of a canonical tensor's possible places that the files have."""
        possible = [*usual, Place(name, size)]
        if self.spec.tied_embeddings and name == EMBEDDING:
            possible.append(Place(HEAD, size))
        if not (place := next((each for each in possible if each.stored in self._keys), None)):
            raise InputError(f"the weights lack {usual[0].stored}")
        if not (found := self._header(place.stored)).is_floating_point():
            raise InputError(f"{place.stored} is stored as {found.dtype}; such quantised weights are not read")
        if found.shape != place.shape:
            shapes = f"{list(found.shape)}, but config.json implies {list(place.shape)}"
            raise InputError(f"{place.stored} has the shape {shapes}")
        return place

    def _check_spare(self, name: str) -> None:
        """Refuses a stored tensor that the model does not use, unless it changes nothing."""
        if name == HEAD and (self.spec.tied_embeddings or self.spec.num_labels):
            return
        if name.endswith(_SHARED_GATE) and self.spec.moe:
            if self.spec.moe.shared_intermediate_size and self._read(name).any():
                raise InputError(f"{name} is not zero, so remove shared_expert_gated from config.json")
        elif not name.endswith("rotary_emb.inv_freq") and self._header(name).numel():
            raise InputError(f"the weights hold {name}, which has no place in this config's {self.family} model")


def stored_tensors(tensors: Iterable[tuple[str, Tensor]], spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """Canonical tensors as transformers expects them. A shared expert that it has, and the model lacks, has no rows."""
    family, moe = FAMILIES[spec.family], spec.moe
    scaled = ((name, tensor * 2 if is_stored_doubled(name, spec) else tensor) for name, tensor in tensors)
    yield from joined(scaled, places_of(canonical_shapes(spec), family))
    if not (moe and family.shared_expert):
        return
    for index in (index for index, layer in enumerate(spec.layers) if isinstance(layer.mlp, MoeSpec)):
        sizes = {}
        if family.shared_expert == "gated" and not (moe.shared_intermediate_size and moe.shared_gate):
            sizes[_SHARED_GATE] = 1, spec.hidden_size
        if not moe.shared_intermediate_size:
            sizes[_SHARED_DOWN] = spec.hidden_size, 0
            sizes |= {f"shared_expert.{part}_proj.weight": (0, spec.hidden_size) for part in ("gate", "up")}
        for name, size in sizes.items():
            yield family.stored_name(f"model.layers.{index}.mlp.{name}"), torch.zeros(size)


def is_stored_doubled(name: str, spec: ModelSpec) -> bool:
    """Whether this is the output matrix of a shared expert that has no gate, in a family whose files must have one.

    A gate of zeros lets half through, so doubling the expert's output gives an ungated one exactly.
    """
    ungated = spec.moe is not None and not spec.moe.shared_gate
    return ungated and FAMILIES[spec.family].shared_expert == "gated" and name.endswith(_SHARED_DOWN)
