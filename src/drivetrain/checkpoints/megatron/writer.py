"""Writes a `torch_dist` checkpoint, one layer's or expert's tensor at a time."""

import argparse
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from drivetrain.checkpoints.megatron.arguments import Arguments
from drivetrain.checkpoints.megatron.checkpoint import LATEST, OWN_KEY, OWN_VERSION
from drivetrain.checkpoints.megatron.distributed import INDEX
from drivetrain.checkpoints.megatron.flags import Given
from drivetrain.checkpoints.megatron.parts import Part, parts_of
from drivetrain.model.spec import ModelSpec
from drivetrain.storage import write_json

RELEASE = "release"
_FILE_BYTES = 2**32
# Transformer Engine's layers hold the norm before them. Megatron's own give their dense norms the same names.
_FUSED_NORMS = {
    "input_layernorm.": ("self_attention.linear_qkv.", "self_attention.in_proj."),
    "pre_mlp_layernorm.": ("mlp.linear_fc1.",),
    "self_attention.q_layernorm.": ("self_attention.linear_q_up_proj.",),
    "self_attention.kv_layernorm.": ("self_attention.linear_kv_up_proj.",),
}


class TorchDistWriter:
    """The tensors of a checkpoint with these arguments, which are planned before any is read."""

    def __init__(self, spec: ModelSpec, given: Given, dtype: Callable[[str], torch.dtype]) -> None:
        """`dtype` gives each canonical tensor's. One that Megatron keeps in fp32, or at an offset, stays exact."""
        self.spec, self.given = spec, given
        self._parts = defaultdict[str, dict[str, Part]](dict)
        for name, part in parts_of(spec, Arguments.model_validate(given | {"passes_rope_factor": True})).items():
            self._parts[part.stored][name] = part
        self._stacked = not any(isinstance(given.get(key), list) for key in ("moe_layer_freq", "linear_attention_freq"))
        self._modules = {re.sub(r"(?<=\.)(weight|bias).*", "", stored) for stored in self._parts}
        self._dtypes: dict[str, torch.dtype] = {}
        for stored, parts in self._parts.items():
            key = self._key(stored)[0]
            for name, part in parts.items():
                own = torch.float32 if part.offset or stored.endswith("expert_bias") else dtype(name)
                self._dtypes[key] = torch.promote_types(own, self._dtypes.get(key, own))
        self.planned = {stored: self._empty(stored, "meta") for stored in self._parts}

    def write(
        self, root: Path, read: Callable[[str], Tensor], own: dict[str, Any], step: Callable[[int], None]
    ) -> None:
        """`read` gives a canonical tensor, and `own` is recorded beside the arguments. `step` is told the progress."""
        folder, files = root / RELEASE, 0
        entries: dict[str, Any] = {}
        places: dict[dcp.MetadataIndex, _StorageInfo] = {}

        def append(index: dcp.MetadataIndex, content: Any) -> None:
            nonlocal files
            with (path := folder / f"__{files}_0.distcp").open("ab") as file:
                start = file.tell()
                torch.save(content, file)
                places[index] = _StorageInfo(path.name, start, file.tell() - start)
                files += file.tell() >= _FILE_BYTES

        for number, (stored, parts) in enumerate(self._parts.items()):
            step(number)
            fused = self._empty(stored, "cpu")
            for name, part in parts.items():
                part.write(fused, read(name))
            key, front, counts = self._key(stored)
            for own_key, tensor in self._split(key, fused):
                size, offsets = torch.Size([*counts, *tensor.shape]), torch.Size([*front, *[0] * tensor.ndim])
                entry = entries.setdefault(
                    own_key, dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), size, [])
                )
                entry.chunks.append(dcp.ChunkStorageMetadata(offsets, (chunk := tensor[(None,) * len(front)]).shape))
                append(dcp.MetadataIndex(own_key, offsets), chunk)
        for key in self._extra_states():
            entries[key] = dcp.BytesStorageMetadata()
            append(dcp.MetadataIndex(key), [None])
        (folder / INDEX).write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
        write_json(folder / "metadata.json", {"sharded_backend": "torch_dist", "sharded_backend_version": 1})
        common = {"args": argparse.Namespace(**self.given), "checkpoint_version": 3.1, "iteration": 0}
        torch.save(common | {OWN_KEY: {"format_version": OWN_VERSION} | own}, folder / "common.pt")
        (root / LATEST).write_text(RELEASE)

    def _empty(self, stored: str, device: str) -> Tensor:
        size = next(iter(self._parts[stored].values())).stored_size
        return torch.empty(size, dtype=self._dtypes[self._key(stored)[0]], device=device)

    def _key(self, stored: str) -> tuple[str, list[int], list[int]]:
        """A standard name's key in the index, with its place and the sizes on any axes of layers and experts."""
        front, counts = [], []
        if match := re.fullmatch(r"(decoder\.layers\.)(\d+)\.(.*)", stored):
            prefix, rest = f"{match[1]}{match[2]}.", match[3]
            for norm, hosts in _FUSED_NORMS.items():
                for host in (host for host in hosts if rest.startswith(norm) and prefix + host in self._modules):
                    rest = rest.replace(norm, f"{host}layer_norm_")
            if self._stacked:
                prefix, front, counts = match[1], [int(match[2])], [self.spec.num_layers]
            if self.spec.moe and (expert := re.search(r"(?<=experts\.)\d+", rest)):
                rest = rest.replace(expert[0], "experts", 1)
                front.append(int(expert[0]))
                counts.append(self.spec.moe.num_experts)
            stored = prefix + rest
        return stored, front, counts

    def _split(self, key: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """The entries of a tensor. DeltaNet's convolution has three."""
        if not (self.spec.deltanet and key.endswith("conv1d.weight")):
            return [(key, tensor)]
        keys = self.spec.deltanet.num_kv_heads * self.spec.deltanet.head_dim
        parts = zip(("query", "key", "value"), tensor.tensor_split([keys, 2 * keys]), strict=True)
        return [(f"{key}.{name}", part.clone()) for name, part in parts]

    def _extra_states(self) -> Iterator[str]:
        """An empty entry for each module that may ask for one. Megatron passes over those that none does."""
        attention = {f"decoder.layers.{layer}.self_attention.core_attention." for layer in range(self.spec.num_layers)}
        for module in sorted(each for each in self._modules | attention if each.endswith(".")):
            key, front, counts = self._key(f"{module}weight")
            if key.endswith(".weight"):
                place, size = (".".join(map(str, each)) for each in (front or [0], counts or [1]))
                yield f"{key.removesuffix('weight')}_extra_state/shard_{place}_{size}"
