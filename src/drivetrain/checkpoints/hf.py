"""The tensors of a Hugging Face folder, as canonical tensors and back."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from drivetrain.errors import InputError
from drivetrain.model.canonical import canonical_shapes
from drivetrain.model.names import EMBEDDING, HEAD
from drivetrain.model.spec import ModelSpec
from drivetrain.storage import checksum, open_tensors, read_json

INDEX = "model.safetensors.index.json"

_MIXTRAL_PARTS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_EXPERT = re.compile(r"(?P<stack>.*\.experts)\.(?P<expert>\d+)\.(?P<part>\w+)\.weight")
_SHARED_DOWN, _SHARED_GATE = "shared_expert.down_proj.weight", "shared_expert_gate.weight"


class StoredWeights(Protocol):
    """A model's weights on disk, in any format, which are read by canonical name."""

    family: str
    spec: ModelSpec

    @property
    def read(self) -> Callable[[str], Tensor]: ...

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
        self.folder, self.family, self.spec = folder, family, spec
        self.files = weight_files(folder)
        self.stored: dict[str, tuple[Path, list[int]]] = {}
        for path in self.files:
            with open_tensors(path) as file:
                for name in file.keys():  # noqa: SIM118 - it is no dict
                    header = file.get_slice(name)
                    if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                        raise InputError(f"{name} is stored as {header.get_dtype()}; quantised weights are not read")
                    self.stored[name] = path, header.get_shape()
        if spec.tied_embeddings and {HEAD, EMBEDDING} <= self.stored.keys():
            self.spec = replace(spec, tied_embeddings=torch.equal(self._read(HEAD), self._read(EMBEDDING)))
        self.places = {name: self._find(name, size) for name, size in canonical_shapes(self.spec).items()}
        for name in sorted(self.stored.keys() - {stored for stored, _ in self.places.values()}):
            self._check_spare(name)

    def read(self, name: str) -> Tensor:
        tensor = self._read(*self.places[name])
        return tensor if (factor := self.stored_factor(name)) == 1 else tensor.float() / factor

    def dtype(self, name: str) -> torch.dtype:
        stored, _ = self.places[name]
        with open_tensors(self.stored[stored][0]) as file:
            return {"BF16": torch.bfloat16, "F16": torch.float16}.get(file.get_slice(stored).get_dtype(), torch.float32)

    def stored_factor(self, name: str) -> int:
        """The factor by which a tensor is stored scaled.

        An ungated shared expert's output is stored doubled if a gate of zeros, which halves it, is beside it.
        """
        gated = name.endswith(_SHARED_DOWN) and name.replace(_SHARED_DOWN, _SHARED_GATE) in self.stored
        return 2 if gated and _ungated(self.spec) else 1

    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(map(checksum, self.files)).encode()).hexdigest()

    def _read(self, stored: str, index: tuple[int | slice, ...] = ()) -> Tensor:
        # Opened anew each time, so that the pages of tensors already read are let go.
        with open_tensors(self.stored[stored][0]) as file:
            return file.get_slice(stored)[index] if index else file.get_tensor(stored)

    def _find(self, name: str, size: tuple[int, ...]) -> tuple[str, tuple[int | slice, ...]]:
        """The stored tensor that holds a canonical one, and where in it."""
        spellings = [stored_name(name, self.family), name]
        if self.spec.tied_embeddings and name == EMBEDDING:
            spellings.append(HEAD)
        stored, expected = next((s for s in spellings if s in self.stored), spellings[0]), list(size)
        index: tuple[int | slice, ...] = ()
        if stored not in self.stored and (match := _EXPERT.fullmatch(name)) and self.spec.moe:
            # transformers 5 can also save its experts stacked and fused.
            fused = match["part"] != "down_proj"
            if (stack := f"{match['stack']}.{'gate_up_proj' if fused else 'down_proj'}") in self.stored:
                first = size[0] if match["part"] == "up_proj" else 0
                stored, index = stack, (int(match["expert"]), slice(first, first + size[0]))
                expected = [self.spec.moe.num_experts, size[0] * (1 + fused), size[1]]
        if stored not in self.stored:
            raise InputError(f"the weights lack {stored}")
        if self.stored[stored][1] != expected:
            raise InputError(f"{stored} has the shape {self.stored[stored][1]}, but config.json implies {expected}")
        return stored, index

    def _check_spare(self, name: str) -> None:
        """Refuses a stored tensor that the model does not use, unless it changes nothing."""
        if name == HEAD and self.spec.tied_embeddings:
            return
        if name.endswith(_SHARED_GATE) and self.spec.moe:
            if self.spec.moe.shared_intermediate_size and self._read(name).any():
                raise InputError(f"{name} is not zero, so remove shared_expert_gated from config.json")
        elif not name.endswith("rotary_emb.inv_freq") and 0 not in self.stored[name][1]:
            raise InputError(f"the weights hold {name}, which has no place in this config's {self.family} model")


def stored_tensors(tensors: Iterable[tuple[str, Tensor]], family: str, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """Canonical tensors as transformers expects them.

    Its Qwen2-MoE always has a gated shared expert. A gate of zeros lets half through, so doubling the expert's output
    gives an ungated one exactly; a missing expert has no rows.
    """
    for name, tensor in tensors:
        yield stored_name(name, family), tensor * 2 if name.endswith(_SHARED_DOWN) and _ungated(spec) else tensor
    if family == "qwen2_moe" and spec.moe:
        for prefix in (f"model.layers.{layer}.mlp." for layer in sorted(spec.moe.layers)):
            if not (spec.moe.shared_intermediate_size and spec.moe.shared_gate):
                yield prefix + _SHARED_GATE, torch.zeros(1, spec.hidden_size)
            if not spec.moe.shared_intermediate_size:
                yield prefix + _SHARED_DOWN, torch.zeros(spec.hidden_size, 0)
                for part in ("gate_proj", "up_proj"):
                    yield f"{prefix}shared_expert.{part}.weight", torch.zeros(0, spec.hidden_size)


def _ungated(spec: ModelSpec) -> bool:
    return spec.moe is not None and not spec.moe.shared_gate


def stored_name(name: str, family: str) -> str:
    """A canonical name as the family's own files spell it."""
    if family != "mixtral":
        return name
    if match := _EXPERT.fullmatch(name):
        name = f"{match['stack']}.{match['expert']}.{_MIXTRAL_PARTS[match['part']]}.weight"
    return name.replace(".mlp.", ".block_sparse_moe.")


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise InputError("there is no model.safetensors; pickled weights (.bin, .pt) can run code, and are not read")
    files = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise InputError(f"{INDEX} has no weight_map")
    return [folder / file for file in sorted(set(files.values()))]
